"""Each command's own flags, its example, and the options of a run that it uses.

A command's docstring is its summary in --help. Every command takes all of a run's options, so that one config serves
them all, and its help lists only those that it `USES`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from moe_parallel.options.data import DataOptions
from moe_parallel.options.export import (
    ADAPTER_FORMAT_HELP,
    AdapterFormat,
    ExportOptions,
    FormOptions,
    UploadOptions,
    adapter_form_problems,
)
from moe_parallel.options.flags import Group, Trait, flag
from moe_parallel.options.layout import KernelOptions, LayoutOptions, MemoryOptions
from moe_parallel.options.lora import LoraOptions
from moe_parallel.options.method import FLAGS_OF, MethodOptions
from moe_parallel.options.model import ModelOptions
from moe_parallel.options.optim import BatchOptions, OptimOptions
from moe_parallel.options.output import METRIC_HELP
from moe_parallel.options.run import Options


def _of(*groups: type[Group], without: str = "") -> tuple[str, ...]:
    return tuple(name for group in groups for name in group.flags() if name not in without.split())


_ONLY_FOR_TRAINING_DATA = (
    "data_weights data_stopping_strategy shuffle packing_strategy add_special_tokens add_tokens train_vision "
    "projector_learning_rate"
)
_ONLY_FOR_SFT = (
    *("data_weights", "data_stopping_strategy", "train_on_prompt", "split_turns", "packing", "packing_strategy"),
    *("add_special_tokens", "add_tokens", "lora_trainable_tokens", "merge_micro_batches", "balance_experts"),
    *("image_folder", "max_image_pixels", "allow_image_urls", "train_vision", "projector_learning_rate"),
    *("fsdp_mode", "enable_overlap", "router_z_loss_coef", "router_bias_update_rate", "profile", "results_csv"),
    *("eval_metric", "eval_samples", "eval_max_new_tokens"),
)
_TO_RUN_A_MODEL = (
    *_of(ModelOptions, MemoryOptions),
    *_of(LayoutOptions, without="fsdp_mode enable_overlap balance_experts ddp_timeout"),
    *_of(KernelOptions, without="activation_checkpointing torch_compile inspect_graph"),
    "adapter_name_or_path",
    "allow_other_base",
)


@dataclass(frozen=True, kw_only=True)
class Command(Group):
    EXAMPLE: ClassVar[str]
    USES: ClassVar[tuple[str, ...]] = ()


@dataclass(frozen=True, kw_only=True)
class RunCommand(Command):
    """A command that works on the model or the data of a run, and so checks all its options as `train` does."""

    ON_RANKS: ClassVar[bool] = True

    run: Options = field(default_factory=Options)


@dataclass(frozen=True, kw_only=True)
class TrainCommand(RunCommand):
    """Fine-tune a model, with its experts sharded over ranks and the rest under FSDP2."""

    EXAMPLE = "moe-parallel train --model_name_or_path Qwen/Qwen3-30B-A3B --data_path train.jsonl --expert_degree 8"
    USES = _of(Options)


@dataclass(frozen=True, kw_only=True)
class MethodCommand(RunCommand):
    """A command that takes the flags of the methods after SFT. Unless it has a `METHOD`, --method names one."""

    METHOD: ClassVar[str | None] = None

    loss: MethodOptions = field(default_factory=MethodOptions)

    def problems(self) -> Iterator[str]:
        if (method := self.loss.method) == "sft":
            return
        for name in self.run.given().keys() & _ONLY_FOR_SFT:
            yield f"--{name} is for supervised training, and {method} has nothing like it. Leave it out."
        if self.run.data.long_examples == "split":
            yield f"{method} cannot split an example. Use --long_examples truncate or drop."
        if self.run.model.load_model_dtype == "float16":
            yield f"{method} has no loss scaling for float16. Use --load_model_dtype bfloat16 or float32."
        if self.loss.generates and self.run.layout.tensor_degree * self.run.layout.context_degree > 1:
            yield f"{method} gives each rank prompts of its own. Leave --tensor_degree and --context_degree out."
        if self.METHOD and not self.run.data.data_path:
            yield f"{method} needs its data. Give --data_path."
        if self.METHOD == "grpo" and not (self.loss.reward_funcs or self.loss.reward_model_name_or_path):
            yield "grpo needs a reward. Give --reward_funcs, as in --reward_funcs rewards.py:is_correct."
        if self.METHOD == "distill" and not self.loss.teacher_model_name_or_path:
            yield "distill needs a teacher. Give --teacher_model_name_or_path."


def _flags_of(method: str) -> tuple[str, ...]:
    return *FLAGS_OF[method].split(), *_of(Options, without=" ".join(_ONLY_FOR_SFT))


@dataclass(frozen=True, kw_only=True)
class DpoCommand(MethodCommand):
    """Train on pairs of a chosen and a rejected answer, with TRL's DPO."""

    METHOD, USES = "dpo", _flags_of("dpo")
    EXAMPLE = "moe-parallel dpo --adapter_name_or_path sft --data_path pairs.jsonl --output_dir dpo"


@dataclass(frozen=True, kw_only=True)
class KtoCommand(MethodCommand):
    """Train on answers that are each labelled good or bad, with TRL's KTO."""

    METHOD, USES = "kto", _flags_of("kto")
    EXAMPLE = "moe-parallel kto --adapter_name_or_path sft --data_path labelled.jsonl --output_dir kto"


@dataclass(frozen=True, kw_only=True)
class GrpoCommand(MethodCommand):
    """Train by reinforcement learning on the rewards of the model's own answers, with TRL's GRPO."""

    METHOD, USES = "grpo", _flags_of("grpo")
    EXAMPLE = "moe-parallel grpo --adapter_name_or_path sft --data_path prompts.jsonl --reward_funcs rewards.py:score"


@dataclass(frozen=True, kw_only=True)
class DistillCommand(MethodCommand):
    """Train on a teacher's probabilities for the model's own answers, with TRL's distillation."""

    METHOD, USES = "distill", _flags_of("distill")
    EXAMPLE = "moe-parallel distill --model_name_or_path small --teacher_model_name_or_path large --data_path in.jsonl"


@dataclass(frozen=True, kw_only=True)
class DataCommand(MethodCommand):
    """Show what a model would learn from the data. It loads no weights."""

    TITLE = "display"
    EXAMPLE = "moe-parallel data --model_name_or_path Qwen/Qwen3-30B-A3B --data_path train.jsonl"
    USES = (
        *_of(ModelOptions, without="load_model_dtype attn_implementation truncate_model_for_debug"),
        *_of(DataOptions, without="shuffle train_vision projector_learning_rate"),
        *("adapter_name_or_path", "per_device_train_batch_size", "gradient_accumulation_steps", "method"),
    )
    ON_RANKS = False

    json: bool = flag(
        False, "Print only the input_ids and labels of each example, or of each of its paths, as JSON lines."
    )
    num_examples: int = flag(3, "How many examples to show.", least=0)


@dataclass(frozen=True, kw_only=True)
class VerifyCommand(RunCommand):
    """Compare real steps on these ranks with plain transformers on one process."""

    TITLE = "verify"
    EXAMPLE = "moe-parallel verify --model_name_or_path Qwen/Qwen3-30B-A3B --expert_degree 8"
    USES = (
        *_of(
            ModelOptions, DataOptions, LayoutOptions, KernelOptions, MemoryOptions, without="eval_data_path ddp_timeout"
        ),
        *_of(BatchOptions, without="per_device_eval_batch_size num_epochs max_steps"),
        *_of(OptimOptions, without="lr_scheduler_type lr_scheduler_kwargs num_warmup_steps warmup_ratio"),
        *_of(LoraOptions, without="lora_dropout"),
        *("freeze", "train_only", "freeze_router", "merge_lora", "merge_base", "output_dir"),
    )

    shrink: bool = flag(False, "Use a narrow model with random weights, so that only the config is read.")
    steps: int = flag(3, "How many steps to compare.", least=1)


@dataclass(frozen=True, kw_only=True)
class PlanCommand(MethodCommand):
    """List the layouts that fit, with their memory, their time and their commands. It loads no weights."""

    TITLE = "plan"
    EXAMPLE = "moe-parallel plan --model_name_or_path Qwen/Qwen3-30B-A3B --gpus 8 --gpu H100 --use_lora all"
    USES = (
        *_of(ModelOptions, LayoutOptions, KernelOptions, MemoryOptions, without="ddp_timeout inspect_graph tf32"),
        *_of(LoraOptions, without="lora_trainable_tokens lora_alpha use_rslora allow_other_base"),
        *("data_path", "columns", "max_seq_length", "packing", "long_examples", "chat_template", "eval_fraction"),
        *("per_device_train_batch_size", "gradient_accumulation_steps", "num_epochs", "max_steps"),
        *(
            "optim",
            "freeze",
            "train_only",
            "freeze_router",
            "router_bias_update_rate",
            "add_tokens",
            "add_special_tokens",
        ),
        *("save_model", "merge_lora", "adapter_format", "text_only_adapter", "method"),
    )
    ON_RANKS = False

    gpus: int = flag(8, "Total number of GPUs.", least=1, below=2**16)
    gpu: str = flag(
        "H100", "GPU model, such as H100, H200, B200, GB200, A100, A100-40GB, L40S, MI300X, 4090 or RTX-PRO-6000."
    )
    gpu_memory_gb: float | None = flag(None, "Memory of each GPU in GiB, in place of that model's.", above=2)
    host_memory_gb: float | None = flag(None, "Host memory of each node in GB, which limits --offload.", above=0)
    gpus_per_node: int = flag(8, "Number of GPUs in a node, which share fast links.", least=1)
    total_tokens: float | None = flag(
        None,
        "Tokens to estimate the hours for. By default those of the run's data or steps, or else a billion.",
        least=1,
    )
    top: int = flag(5, "How many layouts to list.", least=1)
    json: bool = flag(False, "Print one JSON object.")


@dataclass(frozen=True, kw_only=True)
class ReportCommand(Command):
    """Write one HTML page that compares runs."""

    TITLE = "report"
    EXAMPLE = "moe-parallel report runs/first runs/second --output report.html"

    runs: tuple[str, ...] | None = flag(None, "The runs' output folders.", Trait.PATH)
    output: str = flag("report.html", "The file to write.", Trait.PATH)

    def problems(self) -> Iterator[str]:
        if not self.runs:
            yield "report needs a run's output folder, as in: moe-parallel report runs/first runs/second"


@dataclass(frozen=True, kw_only=True)
class ConvertOptions(Group):
    """The options of `moe-parallel export`: what it reads, and what it writes."""

    TITLE = "export"

    checkpoint: str | None = flag(None, "A checkpoint's folder.", Trait.PATH)
    adapter: str | None = flag(
        None, "In place of a checkpoint: an adapter to merge or convert, as a folder or a hub name.", Trait.PATH
    )
    output_dir: str | None = flag(None, "Folder to write to.", Trait.PATH, Trait.ONE_ATTEMPT)
    overwrite_output_dir: bool = flag(False, "Replace the model in a folder that is not empty.", Trait.ONE_ATTEMPT)
    merge_lora: bool = ExportOptions.like(
        "merge_lora", "Of a LoRA checkpoint, write the merged model and not the adapter."
    )
    adapter_format: AdapterFormat | None = flag(
        None, f"Write the adapter in this form, and do not merge it. {ADAPTER_FORMAT_HELP}"
    )
    allow_other_base: bool = LoraOptions.like("allow_other_base")

    form: FormOptions = field(default_factory=FormOptions)
    data: DataOptions = field(default_factory=DataOptions)  # to evaluate a model on, and the seed of its rounding
    model: ModelOptions = field(default_factory=ModelOptions)
    upload: UploadOptions = field(default_factory=UploadOptions)

    @property
    def writes_adapter(self) -> bool:
        return self.adapter_format is not None or self.form.text_only_adapter

    def problems(self) -> Iterator[str]:
        if (self.checkpoint is None) == (self.adapter is None) or self.output_dir is None:
            yield "export needs --output_dir OUT, and either --checkpoint DIR or --adapter DIR, as flags."
        yield from adapter_form_problems(self.adapter_format, self.form.text_only_adapter)
        if self.merge_lora and self.writes_adapter:
            yield "--merge_lora writes a model, and no adapter that could have a form. Leave one flag out."
        if self.data.eval_data_path and self.writes_adapter:
            yield "--eval_data_path is set, but an adapter is written. Run moe-parallel eval on it."
        for name in self.form.about_a_whole_model() if self.writes_adapter else ():
            yield f"--{name} is set, but an adapter is written, and nothing is merged. Leave it out."


@dataclass(frozen=True, kw_only=True)
class ExportCommand(Command):
    """Make a model or an adapter from a checkpoint, or merge or convert an adapter, in one process."""

    EXAMPLE = "moe-parallel export --checkpoint out/checkpoint-500 --output_dir model"
    USES = _of(
        ConvertOptions,
        without=f"load_model_dtype attn_implementation rope_scaling data_path eval_fraction {_ONLY_FOR_TRAINING_DATA}",
    )

    convert: ConvertOptions = field(default_factory=ConvertOptions)


@dataclass(frozen=True, kw_only=True)
class SubjectOptions(Group):
    """The options that name a checkpoint or an adapter for `eval` and `generate` to run."""

    TITLE = "what to run"

    checkpoint: str | None = flag(None, "A checkpoint's folder, in place of a model or an adapter.", Trait.PATH)
    adapter: str | None = flag(
        None,
        "An adapter in any form, as a folder or a hub name. Its base is model_name_or_path, or the one it names.",
        Trait.PATH,
    )

    def problems(self) -> Iterator[str]:
        if self.checkpoint and self.adapter:
            yield "A checkpoint has its own adapter. Give --checkpoint or --adapter, not both."


@dataclass(frozen=True, kw_only=True)
class AnswerOptions(Group):
    TITLE = "answers"

    system_prompt: str | None = flag(None, "A system message for each conversation that has none.")
    max_new_tokens: int = flag(512, "The most tokens in an answer.", least=1)
    temperature: float = flag(
        0, "With 0, take the most likely token. Above 0, sample with the model's own top_k and top_p.", least=0
    )
    output_file: str | None = flag(
        None, "Write each row of the data to this file as a line of JSON, with its answer as `generated`.", Trait.PATH
    )


@dataclass(frozen=True, kw_only=True)
class EvalCommand(RunCommand):
    """Print the loss of a model, an adapter or a checkpoint on data, and score its answers."""

    TITLE = "eval"
    EXAMPLE = "moe-parallel eval --adapter out --data_path test.jsonl --metric last_number"
    USES = (
        *_of(SubjectOptions, AnswerOptions),
        *_TO_RUN_A_MODEL,
        *_of(DataOptions, without=_ONLY_FOR_TRAINING_DATA),
        "per_device_eval_batch_size",
    )

    metric: tuple[str, ...] | None = flag(
        None, f"Answer every example, and score the answers against the data's own. {METRIC_HELP}"
    )
    compare_with: str | None = flag(
        None,
        "A second model or adapter to score beside the first, or none. By default, --metric also scores the base model "
        "that the first was trained from.",
        Trait.PATH,
    )

    answers: AnswerOptions = field(default_factory=AnswerOptions)
    subject: SubjectOptions = field(default_factory=SubjectOptions)

    @property
    def metrics(self) -> tuple[str, ...]:
        """The metrics to score. Without --metric they are those of a run's config."""
        return self.metric or self.run.evaluation.eval_metric or ()

    def problems(self) -> Iterator[str]:
        for name in () if self.metrics else self.answers.given():
            yield f"--{name} has no effect without --metric, since nothing is generated. Add one, or leave it out."


@dataclass(frozen=True, kw_only=True)
class GenerateCommand(RunCommand):
    """Answer prompts, a file of data or a chat, with a model, an adapter or a checkpoint."""

    TITLE = "generate"
    EXAMPLE = "moe-parallel generate --adapter out --data_path test.jsonl --output_file answers.jsonl"
    USES = (
        *_of(AnswerOptions, SubjectOptions),
        *_TO_RUN_A_MODEL,
        *("data_path", "columns", "data_encoding", "text_unit", "alpaca_prompt", "response_template", "skip_bad_rows"),
        *("use_images", "image_folder", "max_image_pixels", "allow_image_urls"),
        *("chat_template", "eos_token", "seed", "max_seq_length", "per_device_eval_batch_size"),
    )

    prompt: tuple[str, ...] | None = flag(None, "One or more prompts to answer, in place of --data_path.")
    chat: bool = flag(False, "Chat with the model in the terminal, in place of --data_path.")
    use_chat_template: bool = flag(
        True, "With False, or if the model has no chat template, each --prompt is continued as plain text."
    )

    answers: AnswerOptions = field(default_factory=AnswerOptions)
    subject: SubjectOptions = field(default_factory=SubjectOptions)

    def problems(self) -> Iterator[str]:
        if not (self.prompt or self.chat or self.run.data.data_path):
            yield 'generate needs a prompt. Give --prompt "Hello", --data_path FILE or --chat.'
        if self.chat and (self.prompt or self.answers.output_file):
            yield "--chat reads the terminal and prints to it. Leave --prompt and --output_file out."
        if not (self.use_chat_template or self.prompt):
            yield "--use_chat_template is only for --prompt. Conversations need the template, and texts get none."


# `moe-parallel NAME` calls `run` in the module of `cli/` that stands beside its options.
COMMANDS: dict[str, tuple[type[Command], str]] = {
    "train": (TrainCommand, "train"),
    "dpo": (DpoCommand, "post_train"),
    "kto": (KtoCommand, "post_train"),
    "grpo": (GrpoCommand, "post_train"),
    "distill": (DistillCommand, "post_train"),
    "data": (DataCommand, "data"),
    "verify": (VerifyCommand, "verify"),
    "plan": (PlanCommand, "plan"),
    "report": (ReportCommand, "report"),
    "export": (ExportCommand, "export"),
    "generate": (GenerateCommand, "generate"),
    "eval": (EvalCommand, "evaluate"),
}
