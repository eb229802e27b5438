"""The flags of each command but `train`, whose flags most of them take too."""

from dataclasses import dataclass

from moe_parallel.errors import UsageError, refuse_all
from moe_parallel.options.conflicts import export_conflicts
from moe_parallel.options.run import (
    ADAPTER_FORMAT_HELP,
    HUB_MODEL_HELP,
    HUB_PRIVATE_HELP,
    MERGE_BASE_HELP,
    OTHER_BASE_HELP,
    PUSH_HELP,
    TEXT_ONLY_HELP,
    AdapterFormat,
    MergeBase,
    Options,
    flag,
    layers_kept,
)


@dataclass(frozen=True)
class VerifyOptions(Options):
    """Compare real steps on these ranks with plain transformers on one process. It takes the flags of train."""

    shrink: bool = flag(
        False, "Use a narrow model with random weights, so that only the config is read.", group="verify"
    )
    steps: int = flag(3, "How many steps to compare.", least=1)


@dataclass(frozen=True)
class DataOptions(Options):
    """Show what a model would learn from the data. It takes the flags of train, and loads no weights."""

    json: bool = flag(False, "Print only each example's input_ids and labels, as JSON lines.", group="display")
    num_examples: int = flag(3, "How many examples to show.", least=0)


@dataclass(frozen=True)
class PlanOptions(Options):
    """List the layouts that fit, from the model's config alone. It takes the flags of train."""

    gpus: int = flag(8, "Total number of GPUs.", group="plan", least=1, below=2**16)
    gpu: str = flag(
        "H100", "GPU model, such as H100, H200, B200, GB200, A100, A100-40GB, L40S, MI300X, 4090 or RTX-PRO-6000."
    )
    gpu_memory_gb: float | None = flag(None, "Memory of each GPU in GiB, in place of that model's.", above=2)
    gpus_per_node: int = flag(8, "Number of GPUs in a node, which share fast links.", least=1)
    total_tokens: float | None = flag(
        None, "Tokens to estimate the hours for. By default those of --max_steps, or else a billion.", least=1
    )
    top: int = flag(5, "How many layouts to list.", least=1)
    json: bool = flag(False, "Print one JSON object.")


@dataclass(frozen=True)
class ReportOptions:
    """Write one HTML page that compares runs, as in: moe-parallel report RUN [RUN ...]"""

    runs: tuple[str, ...] | None = flag(None, "The runs' output folders.", group="report", path=True)
    output: str = flag("report.html", "The file to write.", path=True)


@dataclass(frozen=True)
class ExportOptions:
    """Make a model or an adapter from a checkpoint, or merge or convert an adapter, in one process."""

    checkpoint: str | None = flag(None, "A checkpoint's folder.", group="export", path=True)
    adapter: str | None = flag(
        None, "In place of a checkpoint: an adapter to merge or convert, as a folder or a hub name.", path=True
    )
    output_dir: str | None = flag(None, "Folder to write to.", path=True)
    merge_lora: bool = flag(False, "Of a LoRA checkpoint, write the merged model and not the adapter.")
    merge_base: MergeBase = flag("trained", MERGE_BASE_HELP)
    adapter_format: AdapterFormat | None = flag(
        None, f"Write the adapter in this form, and do not merge it. {ADAPTER_FORMAT_HELP}"
    )
    text_only_adapter: bool = flag(False, TEXT_ONLY_HELP)
    model_name_or_path: str | None = flag(None, "The base model. By default the one that was trained on.", path=True)
    allow_other_base: bool = flag(False, OTHER_BASE_HELP)
    truncate_model_for_debug: bool | int = flag(False, "For an adapter that was trained with this flag.", least=0)
    overwrite_output_dir: bool = flag(False, "Replace the model in a folder that is not empty.")
    trust_remote_code: bool = flag(False, "Run the code that the model or the checkpoint brings.")
    push_to_hub: bool = flag(False, PUSH_HELP)
    hub_model_id: str | None = flag(None, HUB_MODEL_HELP)
    hub_private_repo: bool = flag(True, HUB_PRIVATE_HELP)

    def __post_init__(self) -> None:
        if (self.checkpoint is None) == (self.adapter is None) or self.output_dir is None:
            raise UsageError("export needs --output_dir OUT, and either --checkpoint DIR or --adapter DIR.")
        refuse_all(export_conflicts(self))
        if self.merge_lora and self.writes_adapter:
            raise UsageError("--merge_lora writes a model, and no adapter that could have a form. Leave one flag out.")
        if self.merge_base != "trained" and self.writes_adapter:
            raise UsageError("--merge_base is set, but an adapter is written, and nothing is merged. Leave it out.")
        if self.checkpoint and self.num_layers:
            raise UsageError("A checkpoint knows its number of layers. Leave --truncate_model_for_debug out.")

    @property
    def writes_adapter(self) -> bool:
        return self.adapter_format is not None or self.text_only_adapter

    @property
    def num_layers(self) -> int | None:
        return layers_kept(self.truncate_model_for_debug)


_CHECKPOINT_HELP = "A checkpoint's folder, in place of a model or an adapter."
_ADAPTER_HELP = (
    "An adapter in any form, as a folder or a hub name. Its base is model_name_or_path, or the one it names."
)


@dataclass(frozen=True)
class EvalOptions(Options):
    """Print the loss of a model, an adapter or a checkpoint on data. It takes the flags of train."""

    checkpoint: str | None = flag(None, _CHECKPOINT_HELP, group="eval", path=True)
    adapter: str | None = flag(None, _ADAPTER_HELP, path=True)


@dataclass(frozen=True)
class GenerateOptions(Options):
    """Print the answers of a model, an adapter or a checkpoint. It takes the flags of train, for the layout."""

    prompt: tuple[str, ...] | None = flag(
        None, "What the user says. Several are answered one by one.", group="generate"
    )
    checkpoint: str | None = flag(None, _CHECKPOINT_HELP, path=True)
    adapter: str | None = flag(None, _ADAPTER_HELP, path=True)
    system_prompt: str | None = flag(None, "A system message before each prompt.")
    use_chat_template: bool = flag(True, "With False, or where there is no template, a prompt is continued as it is.")
    max_new_tokens: int = flag(512, "The most tokens in an answer.", least=1)
    temperature: float = flag(
        0, "0 takes the likeliest token. Above it, the model's own top_k and top_p apply.", least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.prompt:
            raise UsageError('generate needs a prompt, as in: moe-parallel generate --adapter out --prompt "Hello"')
