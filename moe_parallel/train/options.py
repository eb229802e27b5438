"""The options of a training run. They are its flags, the keys of its YAML file, its --help and the docs' table."""

from dataclasses import dataclass
from typing import Literal

from moe_parallel.flags import flag
from moe_parallel.messages import UsageError

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

Schedule = Literal[
    "linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt"
]


@dataclass(frozen=True)
class Options:
    """Fine-tune a model, with its experts sharded over ranks and the rest under FSDP2."""

    model_name_or_path: str = flag(DEFAULT_MODEL, "A model on the hub, or its folder.", group="model")
    load_model_dtype: Literal["bfloat16", "float16", "float32"] = flag(
        "bfloat16",
        "How weights and optimizer state are stored. bfloat16 rounds updates stochastically. float16 scales the loss "
        "and keeps the weights that train in float32.",
    )
    attn_implementation: str | None = flag(None, "transformers' name. By default sdpa, or what the model needs.")
    truncate_model_for_debug: bool | int = flag(False, "True keeps the first 2 layers, and N the first N.", least=0)

    data_path: str | None = flag(
        None, "A JSON-lines file. By default data.json if it exists, or else the bundled sample.", group="data"
    )
    max_seq_length: int = flag(4096, "Longer examples are cut to this many tokens.", least=2)
    response_template: str = flag("### Response", "In an output text, the marker after which the loss counts.")
    shuffle: bool = flag(True, "Shuffle the rows anew in each epoch.")
    seed: int = flag(42, "Of the order of the rows and of all other randomness.", least=0, below=2**32)

    expert_degree: int | None = flag(
        None,
        "How many ranks share out a layer's experts. By default the largest divisor of the ranks that is at most the "
        "expert count. 1 is plain FSDP2.",
        group="layout",
        least=1,
    )
    replicate_degree: int = flag(1, "How many whole copies of the model there are (hybrid sharding).", least=1)

    experts_backend: Literal["auto", "grouped_mm", "triton", "scattermoe", "megablocks"] = flag(
        "auto", "The experts' kernels. The named backend runs, or the run is refused.", group="kernels"
    )
    activation_checkpointing: Literal["auto", "selective", "full", "none"] = flag(
        "auto",
        "selective, which auto means, repeats no expert matmul, attention or exchange. full keeps only a layer's input "
        "and routing.",
    )
    mixed_precision: Literal["auto", "bf16", "no"] | bool = flag(
        "auto",
        "Compute in bf16 over float32 weights: auto or True where the device has bf16 instructions, bf16 always, and "
        "no or False never.",
    )
    tf32: bool = flag(False, "Let float32 matmuls use TF32 on a GPU.")

    per_device_train_batch_size: int = flag(1, "Rows on each rank in a micro-batch.", group="optimizer", least=1)
    gradient_accumulation_steps: int = flag(1, "Micro-batches in a step.", least=1)
    num_epochs: float = flag(1, "Passes over the data.", above=0)
    max_steps: int | None = flag(None, "Take this many steps, however many epochs that is.", least=1)
    learning_rate: float = flag(1e-5, "The peak learning rate of AdamW.", least=0)
    lr_scheduler_type: Schedule = flag("linear", "transformers' schedule of this name.")
    num_warmup_steps: int = flag(0, "Steps in which the rate rises from 0.", least=0)
    max_grad_norm: float = flag(1.0, "Clip the global gradient norm to this. 0 does not clip.", least=0)
    weight_decay: float = flag(0.01, "Not applied to norms and biases.", least=0)
    betas: tuple[float, float] = flag((0.9, 0.999), "AdamW's. Its epsilon is 1e-8.", least=0, below=1)
    router_aux_loss_coef: float = flag(0, "The weight of the load-balancing loss.", least=0)

    output_dir: str | None = flag(None, "By default a new folder under runs/.", group="output")
    overwrite_output_dir: bool = flag(False, "Replace the model and metrics in a folder that is not empty.")
    save_model: bool = flag(True, "Write the model to the output folder at the end.")
    logging_steps: int = flag(1, "Print a line every this many steps, and for the last.", least=1)

    def __post_init__(self) -> None:
        if self.lr_scheduler_type == "constant" and self.num_warmup_steps:
            raise UsageError("--lr_scheduler_type constant has no warm-up. Use constant_with_warmup.")
        if self.lr_scheduler_type == "polynomial" and self.learning_rate <= 1e-7:
            raise UsageError("--lr_scheduler_type polynomial decays to 1e-7. Give a --learning_rate above that.")
        if self.mixed_precision == "bf16" and self.load_model_dtype == "float16":
            raise UsageError("--mixed_precision bf16 conflicts with --load_model_dtype float16. Use float32 weights.")

    @property
    def num_layers(self) -> int | None:
        return 2 if self.truncate_model_for_debug is True else self.truncate_model_for_debug or None
