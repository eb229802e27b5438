"""The options of a training run. They are its flags, the keys of its YAML file, its --help and the docs' table."""

import io
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from moe_parallel.errors import UsageError

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEFAULT_DATA = "data.json"
_LORA_ONLY = ("lora_r", "lora_alpha", "lora_dropout", "use_rslora", "merge_lora", "adapter_format", "text_only_adapter")
_NEVER = 2**53  # the bound of a count that people set very high to switch something off

Schedule = Literal[
    "linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt"
]
AdapterFormat = Literal["peft", "per-expert", "vllm", "sglang"]

# `train` and `export` have these flags alike.
ADAPTER_FORMAT_HELP = (
    "peft loads in PEFT. per-expert has a tensor for each expert, and converts for llama.cpp. vllm and sglang are what "
    "that server loads for this model."
)
TEXT_ONLY_HELP = "For a release with a vision tower, give a PEFT adapter the keys of the text-only class."
PUSH_HELP = "Upload the export and its model card to the hub, with the token of hf auth login or HF_TOKEN."
HUB_MODEL_HELP = "The repository to upload to, as OWNER/NAME or NAME. By default the output folder's name."
HUB_PRIVATE_HELP = "Upload only to a private repository."


def flag(default: Any, help: str, group: str | None = None, path: bool = False, **bounds: float) -> Any:
    """A field of an options class. `group` starts a new group, and `bounds` may be least, above and below.

    In a `path`, ~ stands for the home folder.
    """
    return field(default=default, metadata={"help": help, "group": group, "path": path, "bounds": bounds})


def layers_kept(truncate_model_for_debug: bool | int) -> int | None:
    return 2 if truncate_model_for_debug is True else truncate_model_for_debug or None


def check_export_flags(options: Any) -> None:
    """Of `train` or `export`."""
    if options.text_only_adapter and options.adapter_format not in (None, "peft"):
        raise UsageError(
            f"--text_only_adapter conflicts with --adapter_format {options.adapter_format}. Leave one out."
        )
    if not options.push_to_hub and (options.hub_model_id or not options.hub_private_repo):
        name = "hub_model_id" if options.hub_model_id else "hub_private_repo"
        raise UsageError(f"--{name} has no effect without an upload. Add --push_to_hub, or leave it out.")


@dataclass(frozen=True)
class Options:
    """Fine-tune a model, with its experts sharded over ranks and the rest under FSDP2."""

    model_name_or_path: str | None = flag(
        None,
        f"A model on the hub, or its folder. By default the base of adapter_name_or_path, or {DEFAULT_MODEL}.",
        group="model",
        path=True,
    )
    load_model_dtype: Literal["bfloat16", "float16", "float32"] = flag(
        "bfloat16",
        "Dtype of the weights and the optimizer state. bfloat16 uses stochastic rounding. float16 uses loss scaling, "
        "and keeps the trained weights in float32.",
    )
    attn_implementation: str | None = flag(
        None, "Attention implementation, by transformers' name. By default sdpa, or what the model needs."
    )
    trust_remote_code: bool = flag(False, "Run the code that the model brings. Its experts then need expert_degree 1.")
    truncate_model_for_debug: bool | int = flag(False, "Keep only the first layers: 2 with True, or N.", least=0)

    data_path: tuple[str, ...] | None = flag(
        None,
        "Files, globs, folders, or a data set on the hub as OWNER/NAME[:SUBSET][:SPLIT]. By default data.json if it "
        "exists, or else the bundled sample.",
        group="data",
        path=True,
    )
    eval_data_path: tuple[str, ...] | None = flag(None, "Evaluation data, named like data_path.", path=True)
    data_encoding: str | None = flag(
        None, "Encoding of a table or text file that is not in Unicode, such as cp1250 or shift_jis."
    )
    eval_fraction: float = flag(0, "Hold out this fraction of the examples for evaluation.", least=0, below=1)
    columns: dict[str, str] | None = flag(None, "Column mapping, as ours=yours: question=problem,answer=solution.")
    skip_bad_rows: bool = flag(False, "Skip and count the broken rows of a data file.")
    train_on_prompt: bool = flag(False, "Compute the loss on every token, and not only on the responses.")
    response_template: str | None = flag(
        None, "The marker in an output or text column after which the loss counts. For output, ### Response by default."
    )
    chat_template: str | None = flag(
        None, "Chat template in place of the model's: a Jinja file or text, another model's name, alpaca or chatml."
    )
    eos_token: str | None = flag(None, "End-of-sequence token in place of the tokenizer's. It must be one token.")
    max_seq_length: int = flag(
        4096,
        "Maximum sequence length in tokens. Longer examples are truncated, and packing fills it.",
        least=2,
        below=_NEVER,
    )
    packing: bool = flag(False, "Pack several examples into each sequence.")
    packing_strategy: Literal["bfd", "wrapped"] = flag(
        "bfd",
        "bfd (best-fit decreasing) keeps examples whole, with no attention between them. wrapped cuts one stream "
        "into sequences, with attention across its examples.",
    )
    shuffle: bool = flag(True, "Shuffle the data anew in each epoch.")
    seed: int = flag(42, "Random seed, also for the data order.", least=0, below=2**32)

    expert_degree: int | None = flag(
        None,
        "Expert-parallel (EP) size: shards each layer's experts. By default the largest divisor of the world size "
        "that is at most the number of experts. 1 is plain FSDP2.",
        group="layout",
        least=1,
    )
    replicate_degree: int = flag(1, "Number of whole replicas of the model (HSDP).", least=1)
    use_tp_sharding: bool = flag(
        False,
        "Expert tensor parallelism (ETP): each of the expert_degree ranks holds a slice of every expert's "
        "intermediate size. This is not tensor_degree, which shards the dense layers.",
    )
    tensor_degree: int = flag(
        1,
        "Tensor-parallel (TP) size: shards attention heads, dense MLPs and the embedding. The group's ranks get the "
        "same batch.",
        least=1,
    )
    sequence_parallel: bool = flag(False, "Sequence parallelism (SP): between blocks, the TP ranks shard the sequence.")
    loss_parallel: bool = flag(False, "Vocab-parallel loss: the TP ranks shard the head's vocabulary.")
    context_degree: int = flag(
        1, "Context-parallel (Ulysses) size: shards each sequence. The group's ranks get the same batch.", least=1
    )
    fsdp_mode: Literal["hooks", "graph"] = flag(
        "hooks", "hooks is FSDP2. graph is SimpleFSDP: all layers compile as one graph, with FSDP's collectives in it."
    )
    enable_overlap: bool = flag(
        False, "In graph mode, have the compiler bucket FSDP's collectives and overlap them with compute."
    )
    balance_experts: bool = flag(
        False, "Expert load balancing (EPLB): place the experts on ranks by their load in the first batches."
    )
    ddp_timeout: float = flag(
        1800, "Timeout of a collective in seconds, once training has begun.", above=0, below=2**31
    )

    experts_backend: Literal["auto", "grouped_mm", "triton", "scattermoe", "megablocks"] = flag(
        "auto", "The experts' kernels. The named backend runs, or the run is refused.", group="kernels"
    )
    use_scattermoe: bool = flag(False, "Ask for scattermoe. Where it cannot run, auto does, and one line says why.")
    use_megablocks_sharding: bool = flag(
        False, "Ask for megablocks in the same way. scattermoe wins if both are given."
    )
    activation_checkpointing: Literal["auto", "selective", "full", "none"] = flag(
        "auto",
        "What the backward recomputes. auto is the fastest mode that fits. selective recomputes no expert matmul or "
        "attention. full keeps only a layer's input and routing.",
    )
    torch_compile: bool = flag(False, "Compile each layer as one graph, with torch.compile.")
    mixed_precision: Literal["auto", "bf16", "no"] | bool = flag(
        "auto",
        "Compute in bf16 over float32 weights: auto or True where the device has bf16 instructions, bf16 always, and "
        "no or False never.",
    )
    tf32: bool = flag(False, "Let float32 matmuls use TF32 on a GPU.")

    per_device_train_batch_size: int = flag(
        1, "Micro-batch size in sequences, for each rank, or for each TP and CP group.", group="optimizer", least=1
    )
    gradient_accumulation_steps: int = flag(1, "Number of micro-batches in an optimizer step.", least=1)
    num_epochs: float = flag(1, "Number of passes over the data.", above=0, below=2**31)
    max_steps: int | None = flag(None, "Take this many steps, however many epochs that is.", least=1, below=_NEVER)
    learning_rate: float | None = flag(
        None, "The peak learning rate of AdamW. By default 1e-5, or 1e-4 with LoRA.", least=0
    )
    learning_rates: dict[str, float] | None = flag(
        None,
        "Learning rates for some parameters, as in experts=2e-5,norm=0. A parameter gets the first whose pattern, a "
        "regular expression or a glob, is found in its name.",
        least=0,
    )
    lr_scheduler_type: Schedule = flag("linear", "Learning-rate schedule, by transformers' name.")
    num_warmup_steps: int = flag(0, "Number of steps in which the learning rate rises from 0.", least=0)
    max_grad_norm: float = flag(1.0, "Clip the global gradient norm to this. 0 does not clip.", least=0)
    weight_decay: float = flag(0.01, "AdamW's weight decay. Norms and biases get none.", least=0)
    betas: tuple[float, float] = flag((0.9, 0.999), "AdamW's betas. Its epsilon is 1e-8.", least=0, below=1)
    router_aux_loss_coef: float = flag(0, "Weight of the routers' auxiliary load-balancing loss.", least=0)
    freeze_router: bool = flag(False, "Do not train the routers.")

    use_lora: Literal["none", "attn-only", "mlp-only", "all"] | bool | None = flag(
        None,
        "Train adapters only: none, attn-only, mlp-only (routed and shared experts and dense MLPs) or all, which "
        "True means too. By default none, or all in a demonstration that names neither data nor a model.",
        group="LoRA",
    )
    lora_r: int = flag(16, "LoRA rank. An expert's fused gate and up projection is one layer.", least=1)
    lora_alpha: float = flag(16, "LoRA alpha. An adapter's output is scaled by this over the rank.", above=0)
    lora_dropout: float = flag(0, "Dropout on the adapters' input.", least=0, below=1)
    use_rslora: bool = flag(False, "Rank-stabilized LoRA: scale by alpha over the square root of the rank.")
    merge_lora: bool = flag(False, "Save the merged model, with the adapter in its subfolder adapter.")
    adapter_name_or_path: str | None = flag(
        None, "An adapter to go on training, in any adapter_format. Its config sets targets and ranks.", path=True
    )
    adapter_format: AdapterFormat = flag("peft", f"The form of the saved adapter. {ADAPTER_FORMAT_HELP}")
    text_only_adapter: bool = flag(False, TEXT_ONLY_HELP)

    output_dir: str | None = flag(
        None,
        "Folder for the model, checkpoints and metrics. By default a new one under runs/.",
        group="output",
        path=True,
    )
    overwrite_output_dir: bool = flag(
        False, "Replace the model, checkpoints and metrics in a folder that is not empty."
    )
    save_model: bool = flag(True, "Write the model to the output folder at the end.")
    push_to_hub: bool = flag(False, PUSH_HELP)
    hub_model_id: str | None = flag(None, HUB_MODEL_HELP)
    hub_private_repo: bool = flag(True, HUB_PRIVATE_HELP)
    save_steps: int | None = flag(None, "Write a checkpoint every this many steps.", least=1, below=_NEVER)
    save_total_limit: int | None = flag(None, "Keep only this many checkpoints, the newest.", least=1, below=_NEVER)
    resume_from_checkpoint: bool | str = flag(
        False, "A checkpoint's folder, or True for the newest whole one in output_dir, if there is any.", path=True
    )
    resume_despite_changes: bool = flag(
        False, "Resume although the model, data, LoRA shape or global batch has changed."
    )
    logging_steps: int = flag(1, "Log the metrics every this many steps, and for the last.", least=1, below=_NEVER)
    eval_steps: int | None = flag(
        None, "Evaluate every this many steps, as well as after the last.", least=1, below=_NEVER
    )
    report_to: tuple[str, ...] | None = flag(None, "Also log to tensorboard, wandb or both.")
    profile: bool = flag(False, "Write a profiler trace of a few warm steps to the output folder.")
    inspect_graph: bool = flag(False, "Print the collectives of each compiled graph.")
    results_csv: str | None = flag(None, "Append the run's speed and memory to this table.", path=True)
    label: str | None = flag(None, "The run's name in reports, results_csv and wandb. By default the output folder's.")

    def __post_init__(self) -> None:
        if isinstance(self.use_lora, bool):
            object.__setattr__(self, "use_lora", "all" if self.use_lora else "none")
        if unknown := self.trackers - {"tensorboard", "wandb"}:
            raise UsageError(f"--report_to takes tensorboard and wandb, not {min(unknown)!r}.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.data_encoding or "utf-8")
        except (LookupError, ValueError) as error:
            raise UsageError(
                f"--data_encoding {self.data_encoding} is no encoding. Use Python's name, such as cp1250 or shift_jis."
            ) from error
        if self.resume_from_checkpoint is True and not self.output_dir:
            raise UsageError(
                "--resume_from_checkpoint True looks in --output_dir. Give that, or a checkpoint's folder."
            )
        if self.balance_experts and self.use_tp_sharding:
            raise UsageError("Under --use_tp_sharding the load is even already. Leave --balance_experts out.")
        if self.eval_data_path and self.eval_fraction:
            raise UsageError("--eval_data_path conflicts with --eval_fraction. Give one of them.")
        if self.eval_steps and not (self.eval_data_path or self.eval_fraction):
            raise UsageError("--eval_steps has no examples to evaluate on. Add --eval_data_path or --eval_fraction.")
        if self.packing_strategy != "bfd" and not self.packing:
            raise UsageError("--packing_strategy has no effect without packing. Add --packing, or leave it out.")
        if self.lr_scheduler_type == "constant" and self.num_warmup_steps:
            raise UsageError("--lr_scheduler_type constant has no warm-up. Use constant_with_warmup.")
        if self.lr_scheduler_type == "polynomial" and self.peak_learning_rate <= 1e-7:
            raise UsageError("--lr_scheduler_type polynomial decays to 1e-7. Give a --learning_rate above that.")
        if self.mixed_precision == "bf16" and self.load_model_dtype == "float16":
            raise UsageError("--mixed_precision bf16 conflicts with --load_model_dtype float16. Use float32 weights.")
        check_export_flags(self)
        for name in _LORA_ONLY:
            if not self.trains_adapters and getattr(self, name) != getattr(Options, name):
                raise UsageError(f"--{name} has no effect without LoRA. Add --use_lora all, or leave it out.")
        if self.preferred_backend and self.experts_backend not in ("auto", self.preferred_backend):
            raise UsageError(
                f"--experts_backend {self.experts_backend} conflicts with the flag for {self.preferred_backend}. "
                "Give one of them."
            )
        if self.adapter_name_or_path and self.use_lora == "none":
            raise UsageError(
                "--adapter_name_or_path conflicts with --use_lora none. Merge it with moe-parallel export."
            )
        for name in ("merge_lora", "push_to_hub"):
            if getattr(self, name) and not self.save_model:
                raise UsageError(f"--{name} conflicts with --save_model False. Leave one out.")

    def with_default_data(self, exists: bool | None = None) -> Self:
        """Name data.json if no data is named and it `exists`, which is by default looked up in the working folder."""
        exists = Path(DEFAULT_DATA).exists() if exists is None else exists
        return replace(self, data_path=(DEFAULT_DATA,)) if self.data_path is None and exists else self

    @property
    def preferred_backend(self) -> str | None:
        return "scattermoe" if self.use_scattermoe else "megablocks" if self.use_megablocks_sharding else None

    @property
    def named_checkpoint(self) -> Path | None:
        return Path(self.resume_from_checkpoint).expanduser() if isinstance(self.resume_from_checkpoint, str) else None

    @property
    def trackers(self) -> set[str]:
        return {name.strip().lower() for word in self.report_to or () for name in word.split(",")} - {"none"}

    @property
    def packs(self) -> str | None:
        return self.packing_strategy if self.packing else None

    @property
    def is_demonstration(self) -> bool:
        return self.data_path is None

    @property
    def lora_scope(self) -> str:
        return str(self.use_lora or "") or (
            "all" if self.is_demonstration and self.model_name_or_path is None else "none"
        )

    @property
    def trains_adapters(self) -> bool:
        return self.lora_scope != "none" or self.adapter_name_or_path is not None

    @property
    def peak_learning_rate(self) -> float:
        return self.learning_rate if self.learning_rate is not None else 1e-4 if self.trains_adapters else 1e-5

    @property
    def num_layers(self) -> int | None:
        return layers_kept(self.truncate_model_for_debug)
