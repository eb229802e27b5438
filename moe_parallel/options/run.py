"""The options of a training run. They are its flags, the keys of its YAML file, its --help and the docs' table."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from moe_parallel.errors import refuse_all
from moe_parallel.options.conflicts import find_conflicts

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEFAULT_DATA = "data.json"
DEFAULT_LENGTH = 4096
_NEVER = 2**53  # the bound of a count that people set very high to switch something off

Schedule = Literal[
    "linear",
    "cosine",
    "cosine_with_min_lr",
    "cosine_with_restarts",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
]
AdapterFormat = Literal["peft", "per-expert", "vllm", "sglang"]
MergeBase = Literal["trained", "original"]

# `train` and `export` have these flags alike.
ADAPTER_FORMAT_HELP = (
    "peft loads in PEFT. per-expert has a tensor for each expert, and converts for llama.cpp. vllm and sglang are what "
    "that server loads for this model."
)
MERGE_BASE_HELP = (
    "Where a run has quantized the experts, merge into the dequantized weights that it saw (trained), or into the "
    "source's (original)."
)
TEXT_ONLY_HELP = "For a release with a vision tower, give a PEFT adapter the keys of the text-only class."
OTHER_BASE_HELP = "Apply the adapter although it was trained on other weights than the base model's."
PUSH_HELP = "Upload the export and its model card to the hub, with the token of hf auth login or HF_TOKEN."
HUB_MODEL_HELP = "The repository to upload to, as OWNER/NAME or NAME. By default the output folder's name."
HUB_PRIVATE_HELP = "Upload only to a private repository."


def flag(default: Any, help: str, group: str | None = None, path: bool = False, **bounds: float) -> Any:
    """A field of an options class. `group` starts a new group, and `bounds` may be least, most, above and below.

    In a `path`, ~ stands for the home folder.
    """
    return field(default=default, metadata={"help": help, "group": group, "path": path, "bounds": bounds})


def layers_kept(truncate_model_for_debug: bool | int) -> int | None:
    return 2 if truncate_model_for_debug is True else truncate_model_for_debug or None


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
    trust_remote_code: bool = flag(False, "Run the code that the model or its tokenizer brings.")
    truncate_model_for_debug: bool | int = flag(False, "Keep only the first layers: 2 with True, or N.", least=0)

    data_path: tuple[str, ...] | None = flag(
        None,
        "Files, globs, folders, or a data set on the hub as OWNER/NAME[:SUBSET][:SPLIT], each with a slice such as "
        "[:1000] if wanted. By default data.json if it exists, or else the bundled sample.",
        group="data",
        path=True,
    )
    data_weights: tuple[float, ...] | None = flag(
        None, "Each source's share of the examples that are drawn, in the order of data_path, as in 0.7 0.3.", least=0
    )
    data_stopping_strategy: Literal["all_exhausted", "first_exhausted"] = flag(
        "all_exhausted",
        "When an epoch of a weighted mix ends: once every example has been drawn, so that some repeat, or once one "
        "source is used up, so that the others' last examples are left out.",
    )
    eval_data_path: tuple[str, ...] | None = flag(
        None, "Evaluation data, named like data_path. Several sets each get their own loss too.", path=True
    )
    data_encoding: str | None = flag(
        None, "Encoding of a table or text file that is not in Unicode, such as cp1250 or shift_jis."
    )
    eval_fraction: float = flag(0, "Hold out this fraction of the examples for evaluation.", least=0, below=1)
    columns: dict[str, str] | None = flag(None, "Column mapping, as ours=yours: question=problem,answer=solution.")
    skip_bad_rows: bool = flag(False, "Skip and count the broken rows of a data file.")
    train_on_prompt: bool | Literal["conversations", "completions"] = flag(
        False,
        "Compute the loss on every token, and not only on the responses. completions does so only in rows of a prompt "
        "and a completion, and conversations in all other rows that have turns.",
    )
    alpaca_prompt: bool = flag(False, "Put Alpaca rows into Stanford Alpaca's own prompt, with no chat template.")
    response_template: str | None = flag(
        None, "The marker in an output or text column after which the loss counts. For output, ### Response by default."
    )
    chat_template: str | None = flag(
        None, "Chat template in place of the model's: a Jinja file or text, another model's name, alpaca or chatml."
    )
    eos_token: str | None = flag(None, "End-of-sequence token in place of the tokenizer's. It must be one token.")
    add_special_tokens: tuple[str, ...] | bool = flag(
        False,
        "Tokens to add to the vocabulary. The markers of chat_template that it lacks are added too, and with no value "
        "only those.",
    )
    add_tokens: tuple[str, ...] | None = flag(None, "Tokens to add that are not special, and so stay in decoded text.")
    max_seq_length: int | None = flag(
        None,
        "Maximum sequence length in tokens, which packing fills. By default 4096, and a longer conversation then stays "
        "whole, as a sequence of its own.",
        least=2,
        below=_NEVER,
    )
    long_examples: Literal["split", "truncate", "drop"] | None = flag(
        None,
        "What happens to an example that passes max_seq_length: split, truncate or drop. By default plain text is "
        "split, and any other example is truncated if max_seq_length is set.",
    )
    text_unit: Literal["line", "paragraph", "file"] | None = flag(
        None,
        "What one example of a plain text file is: a line, a paragraph or the file. By default a line, and a file "
        "with wrapped lines is refused.",
    )
    packing: bool = flag(False, "Pack several examples into each sequence.")
    packing_strategy: Literal["bfd", "wrapped"] = flag(
        "bfd",
        "bfd (best-fit decreasing) keeps examples whole, with no attention between them. wrapped cuts one stream "
        "into sequences, with attention across its examples.",
    )
    shuffle: bool = flag(True, "Shuffle the data anew in each epoch.")
    seed: int = flag(42, "Random seed, also for the data order.", least=0, below=2**32)

    use_images: bool = flag(
        True,
        "Give a model with a vision tower the data's images. With False, a column of them is left out, for any model.",
        group="images",
    )
    image_folder: str | None = flag(
        None, "Where the images' paths start. By default at the data file's folder, or else the working one.", path=True
    )
    max_image_pixels: int = flag(
        2**20, "Scale a larger image down to this, before the model's processor sees it.", least=1
    )
    allow_image_urls: bool = flag(False, "Download the images that the data gives as URLs, once, into the cache.")
    train_vision: Literal["projector", "all", "none"] = flag(
        "projector", "What trains of the vision tower. Under LoRA the projector trains whole, and all adapts the rest."
    )
    projector_learning_rate: float | None = flag(None, "The projector's own peak learning rate.", least=0)

    expert_degree: int | None = flag(
        None,
        "Expert-parallel (EP) size: shards each layer's experts. By default as many of a node's ranks as the experts "
        "allow, or of all ranks if the model does not fit so. 1 is plain FSDP2.",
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
    balance_experts: Literal["auto"] | bool = flag(
        "auto",
        "Expert load balancing (EPLB). auto places the experts on ranks by the load that the steps count, and again "
        "when it drifts. True places them once, by extra forwards over the first batches.",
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
        "What the backward recomputes. auto keeps as much as fits, layer by layer. selective recomputes no expert "
        "matmul or attention. full keeps only a layer's input and routing.",
    )
    torch_compile: Literal["auto"] | bool = flag(
        "auto",
        "Compile each layer as one graph, with torch.compile. auto does so on a GPU if the run is long enough to gain, "
        "checks the result against eager, and else goes on eagerly. It stays eager in fp32 and under TP or CP.",
    )
    mixed_precision: Literal["auto", "bf16", "no"] | bool = flag(
        "auto",
        "Compute in bf16 over float32 weights: auto or True where the device has bf16 instructions, bf16 always, and "
        "no or False never.",
    )
    tf32: bool = flag(False, "Let float32 matmuls use TF32 on a GPU.")

    quantize_experts: Literal["auto", "none", "nf4", "fp8"] = flag(
        "auto",
        "How frozen experts are stored. auto keeps a quantized release's own format, none dequantizes it, and nf4 "
        "(QLoRA) and fp8 quantize them as they load.",
        group="memory",
    )
    load_in_4bit: bool = flag(False, "The same as quantize_experts nf4.")
    offload: tuple[str, ...] | None = flag(
        None,
        "Keep any of these in host memory: experts, which must be frozen and are streamed a layer ahead; activations; "
        "optimizer, whose step then runs on the host.",
    )

    per_device_train_batch_size: int = flag(
        1, "Micro-batch size in sequences, for each rank, or for each TP and CP group.", group="optimizer", least=1
    )
    per_device_eval_batch_size: int | None = flag(
        None, "Micro-batch size in evaluation. By default that of the training.", least=1
    )
    gradient_accumulation_steps: int = flag(1, "Number of micro-batches in an optimizer step.", least=1)
    merge_micro_batches: bool = flag(
        True,
        "Run a step's examples as fewer, longer packed sequences, of at most per_device_train_batch_size times "
        "max_seq_length tokens. The gradient is the same.",
    )
    num_epochs: float = flag(1, "Number of passes over the data.", above=0, below=2**31)
    max_steps: int | None = flag(None, "Take this many steps, however many epochs that is.", least=1, below=_NEVER)
    optim: Literal["adamw", "adamw_8bit"] = flag(
        "adamw", "adamw_8bit keeps the moments in 8 bits, by bitsandbytes. An embedding's stay as they are."
    )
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
    lr_scheduler_kwargs: dict[str, float] | None = flag(
        None, "The schedule's own settings, by transformers' names, as in min_lr_rate=0.1.", least=0
    )
    num_warmup_steps: int | float | Literal["auto"] = flag(
        0,
        "Number of steps in which the learning rate rises from 0. Below 1, a share of all steps. auto is 3% of them, "
        "rounded down, and at most 100.",
        least=0,
    )
    warmup_ratio: float = flag(0, "The warm-up as a share of all steps, rounded up.", least=0, most=1)
    max_grad_norm: float = flag(1.0, "Clip the global gradient norm to this. 0 does not clip.", least=0)
    weight_decay: float = flag(0.01, "AdamW's weight decay. Norms and biases get none.", least=0)
    betas: tuple[float, float] = flag((0.9, 0.999), "AdamW's betas.", least=0, below=1)
    adam_epsilon: float = flag(1e-8, "AdamW's epsilon.", above=0)
    router_aux_loss_coef: float = flag(0, "Weight of the routers' auxiliary load-balancing loss.", least=0)
    router_z_loss_coef: float = flag(0, "Weight of the router z-loss, which keeps the routers' logits small.", least=0)
    router_bias_update_rate: float = flag(
        0, "Aux-loss-free balancing: how far a step moves each expert's bias. DeepSeek-V3 used 0.001.", least=0
    )
    freeze_router: bool = flag(False, "Do not train the routers.")

    use_lora: Literal["none", "attn-only", "mlp-only", "all"] | bool | None = flag(
        None,
        "Train adapters only: none, attn-only, mlp-only (routed and shared experts and dense MLPs) or all, which "
        "True means too. By default none, or all in a demonstration that names neither data nor a model.",
        group="LoRA",
    )
    lora_target_modules: tuple[str, ...] | None = flag(
        None,
        "What to adapt, as in PEFT, in place of use_lora's choice: names with spaces or commas between them, one "
        "regular expression, or all-linear.",
    )
    lora_target_parameters: tuple[str, ...] | None = flag(
        None, "Weights to adapt, as in PEFT, such as experts.gate_up_proj. Also in place of use_lora's choice."
    )
    lora_modules_to_save: tuple[str, ...] | None = flag(None, "Modules to train whole beside the adapters, as in PEFT.")
    lora_trainable_tokens: tuple[str, ...] | None = flag(
        None,
        "Tokens or token ids whose rows of the embedding and the head train beside the adapters, or none. By default "
        "the added tokens among the targets that the base model never trained.",
    )
    lora_r: int = flag(16, "LoRA rank. An expert's fused gate and up projection is one layer.", least=1)
    lora_alpha: float = flag(16, "LoRA alpha. An adapter's output is scaled by this over the rank.", above=0)
    lora_dropout: float | None = flag(
        None, "Dropout on the adapters' input. By default 0, or that of adapter_name_or_path.", least=0, below=1
    )
    use_rslora: bool = flag(False, "Rank-stabilized LoRA: scale by alpha over the square root of the rank.")
    lora_dtype: Literal["float32", "bfloat16"] = flag(
        "float32", "Dtype of the adapters and their optimizer state. bfloat16 uses stochastic rounding."
    )
    merge_lora: bool = flag(False, "Save the merged model, with the adapter in its subfolder adapter.")
    merge_base: MergeBase = flag("trained", MERGE_BASE_HELP)
    adapter_name_or_path: str | None = flag(
        None, "An adapter to go on training, in any adapter_format. Its config sets targets and ranks.", path=True
    )
    allow_other_base: bool = flag(False, OTHER_BASE_HELP)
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
    save_strategy: Literal["steps", "epoch", "best", "no"] | None = flag(
        None,
        "When to write a checkpoint: by save_steps (500 if it is not set), after each epoch, at each best evaluation, "
        "or only when told to stop. By default by save_steps if it is set, and else by save_minutes.",
    )
    save_steps: int | float | None = flag(
        None, "Write a checkpoint every this many steps. Below 1, a share of all steps.", above=0, below=_NEVER
    )
    save_minutes: float = flag(
        30,
        "With no save_strategy and no save_steps, write a checkpoint this often. Only the newest is kept, and it is "
        "removed once the export is complete.",
        above=0,
        below=_NEVER,
    )
    save_total_limit: int | None = flag(
        None, "Keep only this many checkpoints: the newest, and the best.", least=1, below=_NEVER
    )
    resume_from_checkpoint: bool | str = flag(
        False, "A checkpoint's folder, or True for the newest whole one in output_dir, if there is any.", path=True
    )
    resume_despite_changes: bool = flag(
        False, "Resume although the model, data, LoRA shape or global batch has changed."
    )
    logging_steps: int | float = flag(
        1,
        "Log the metrics every this many steps, and for the last. Below 1, a share of all steps.",
        above=0,
        below=_NEVER,
    )
    report_to: tuple[str, ...] | None = flag(None, "Also log to any of tensorboard, wandb and trackio.")
    profile: bool = flag(False, "Write a profiler trace of a few warm steps to the output folder.")
    inspect_graph: bool = flag(False, "Print the collectives of each compiled graph.")
    results_csv: str | None = flag(None, "Append the run's speed and memory to this table.", path=True)
    label: str | None = flag(
        None, "The run's name in reports, results_csv and trackers. By default the output folder's."
    )

    eval_strategy: Literal["steps", "epoch", "no"] | None = flag(
        None,
        "When to evaluate, as well as after the last step: by eval_steps (logging_steps if it is not set), after each "
        "epoch, or not at all. By default by eval_steps, if it is set.",
        group="evaluation",
    )
    eval_steps: int | float | None = flag(
        None, "Evaluate every this many steps. Below 1, a share of all steps.", above=0, below=_NEVER
    )
    eval_on_start: bool = flag(False, "Also evaluate before the first step.")
    load_best_model_at_end: bool = flag(
        False, "Export the model of the best evaluation. Each best one so far gets a checkpoint, which pruning keeps."
    )
    early_stopping_patience: int | None = flag(
        None, "Stop after this many evaluations in a row that are no better than the best.", least=1
    )
    metric_for_best_model: str | None = flag(
        None, "The evaluation's metric that says which is best, with or without eval_. By default eval_loss."
    )
    greater_is_better: bool | None = flag(None, "Of that metric. By default True, unless it is a loss.")

    def __post_init__(self) -> None:
        if isinstance(self.use_lora, bool):
            object.__setattr__(self, "use_lora", "all" if self.use_lora else "none")
        if self.lora_dropout == 0 and not self.adapter_name_or_path:
            object.__setattr__(self, "lora_dropout", None)
        if self.load_in_4bit and self.quantize_experts in ("auto", "nf4"):
            object.__setattr__(self, "quantize_experts", "nf4")
            object.__setattr__(self, "load_in_4bit", False)
        for name in ("save_steps", "eval_steps", "logging_steps", "num_warmup_steps"):
            if isinstance(steps := getattr(self, name), float) and steps.is_integer():
                object.__setattr__(self, name, int(steps))
        refuse_all(find_conflicts(self))

    def with_default_data(self, exists: bool | None = None) -> Self:
        """Name data.json if no data is named and it `exists`, which is by default looked up in the working folder."""
        exists = Path(DEFAULT_DATA).exists() if exists is None else exists
        return replace(self, data_path=(DEFAULT_DATA,)) if self.data_path is None and exists else self

    @property
    def preferred_backend(self) -> str | None:
        return "scattermoe" if self.use_scattermoe else "megablocks" if self.use_megablocks_sharding else None

    @property
    def quantizes_experts(self) -> bool:
        return self.quantize_experts in ("nf4", "fp8")

    @property
    def named_checkpoint(self) -> Path | None:
        return Path(self.resume_from_checkpoint).expanduser() if isinstance(self.resume_from_checkpoint, str) else None

    @property
    def trackers(self) -> set[str]:
        return {name.strip().lower() for word in self.report_to or () for name in word.split(",")} - {"none"}

    @property
    def evaluates(self) -> bool:
        return bool(self.eval_data_path or self.eval_fraction) and self.eval_strategy != "no"

    @property
    def keeps_best(self) -> bool:
        """Whether each best evaluation so far gets a checkpoint."""
        return self.load_best_model_at_end or self.save_strategy == "best"

    @property
    def tracks_best(self) -> bool:
        return self.keeps_best or self.early_stopping_patience is not None

    @property
    def saves_by_the_clock(self) -> bool:
        return not (self.save_strategy or self.save_steps)

    @property
    def plans_checkpoints(self) -> bool:
        """Whether the user has asked for any."""
        return self.keeps_best or (self.save_strategy != "no" and bool(self.save_strategy or self.save_steps))

    @property
    def adds_tokens(self) -> bool:
        return bool(self.add_special_tokens or self.add_tokens)

    @property
    def names_lora_targets(self) -> bool:
        return bool(self.lora_target_modules or self.lora_target_parameters)

    @property
    def sequence_length(self) -> int:
        """What packing fills."""
        return self.max_seq_length or DEFAULT_LENGTH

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
