"""The options that decide where and how a step is computed: the layout, the kernels and the memory savers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from moe_parallel.options.flags import Group, Trait, flag


@dataclass(frozen=True, kw_only=True)
class LayoutOptions(Group):
    TITLE = "layout"

    expert_degree: int | None = flag(
        None,
        "The expert-parallel (EP) size: the number of ranks over which each layer's experts are sharded. The default "
        "is as many of one node's ranks as the experts allow, or as many of all ranks if the model would not fit "
        "otherwise. 1 means plain FSDP2.",
        least=1,
    )
    replicate_degree: int = flag(
        1, "The number of full replicas of the model, each sharded over its own ranks (HSDP).", least=1
    )
    use_tp_sharding: bool = flag(
        False,
        "Use expert tensor parallelism (ETP): each of the --expert_degree ranks holds a slice of every expert, cut "
        "along the intermediate dimension. To shard the dense layers, use --tensor_degree instead.",
    )
    tensor_degree: int = flag(
        1,
        "The tensor-parallel (TP) size: the number of ranks over which attention heads, dense MLPs and the embedding "
        "are sharded. The ranks of a TP group get the same batch.",
        least=1,
    )
    sequence_parallel: bool = flag(
        False,
        "Use sequence parallelism (SP): between blocks, the activations are sharded along the sequence over the "
        "--tensor_degree ranks.",
    )
    loss_parallel: bool = flag(
        False, "Use a vocab-parallel loss: the LM head is sharded along the vocabulary over the --tensor_degree ranks."
    )
    context_degree: int = flag(
        1,
        "The context-parallel (CP) size: the number of ranks over which each sequence is split, as in Ulysses. The "
        "ranks of a CP group get the same batch.",
        least=1,
    )
    fsdp_mode: Literal["hooks", "graph"] = flag(
        "hooks",
        "The FSDP implementation. hooks is FSDP2. graph is SimpleFSDP, which compiles all layers into one graph that "
        "includes FSDP's collectives.",
    )
    enable_overlap: bool = flag(
        False, "With --fsdp_mode graph, let the compiler bucket FSDP's collectives and overlap them with compute."
    )
    dispatch_chunks: Literal["auto"] | int = flag(
        "auto",
        "Split the tokens into this many chunks, at most 16, so that the all-to-all of one chunk overlaps the expert "
        "computation of another. auto chooses the number, and uses 1 where chunking would not be faster.",
        least=1,
        most=16,
    )
    balance_experts: Literal["auto"] | bool = flag(
        "auto",
        "Move experts between ranks to even out the load (EPLB). Routing does not change. auto places the experts by "
        "the load measured during training, and again when that load drifts. True places them once, after extra "
        "forward passes over the first batches. False never moves them.",
    )
    ddp_timeout: float = flag(
        1800,
        "The timeout of a collective operation in seconds. It applies once training has begun.",
        above=0,
        below=2**31,
    )

    def problems(self) -> Iterator[str]:
        if self.balance_experts is True and self.use_tp_sharding:
            yield (
                "--balance_experts has no effect with --use_tp_sharding, where the load is even already. Leave it out."
            )


@dataclass(frozen=True, kw_only=True)
class KernelOptions(Group):
    TITLE = "kernels"

    experts_backend: Literal["auto", "grouped_mm", "triton", "scattermoe", "megablocks"] = flag(
        "auto",
        "The kernels that compute the experts. If you name a backend that cannot run, the command stops with an error.",
    )
    use_scattermoe: bool = flag(
        False,
        "Prefer the scattermoe backend. If it cannot run, fall back to --experts_backend auto and log the reason.",
    )
    use_megablocks_sharding: bool = flag(
        False,
        "Prefer the megablocks backend. If it cannot run, fall back to --experts_backend auto and log the reason. "
        "--use_scattermoe wins if both flags are given.",
    )
    activation_checkpointing: Literal["auto", "selective", "full", "none"] = flag(
        "auto",
        "Which activations the backward pass recomputes to save memory. auto keeps as many as fit, layer by layer. "
        "selective recomputes everything except the expert matmuls and attention. full keeps only each layer's input "
        "and routing.",
    )
    torch_compile: Literal["auto"] | bool = flag(
        "auto",
        "Compile each layer as one graph with torch.compile: auto, True or False. auto compiles on a GPU if the run "
        "is long enough to benefit, checks the result against eager mode, and falls back to eager mode if that check "
        "fails. auto does not compile in fp32, or with tensor or context parallelism.",
    )
    inspect_graph: bool = flag(False, "Print the collective operations in each compiled graph.")
    mixed_precision: Literal["auto", "bf16", "no"] | bool = flag(
        "auto",
        "Whether to compute in bf16 when the weights are float32. auto or True does so if the device has bf16 "
        "instructions, bf16 always does, and no or False never does.",
    )
    tf32: bool = flag(False, "Let float32 matmuls use TF32 on a GPU.")

    @property
    def preferred_backend(self) -> str | None:
        """The backend that a `use_*` flag asks for, if any. It falls back to auto where it cannot run."""
        return "scattermoe" if self.use_scattermoe else "megablocks" if self.use_megablocks_sharding else None

    @property
    def has_automatic_backend(self) -> bool:
        return self.experts_backend == "auto" and not self.preferred_backend

    def problems(self) -> Iterator[str]:
        if self.preferred_backend and self.experts_backend not in ("auto", self.preferred_backend):
            yield (
                f"--experts_backend {self.experts_backend} conflicts with the flag for {self.preferred_backend}. "
                "Give one of them."
            )


@dataclass(frozen=True, kw_only=True)
class MemoryOptions(Group):
    TITLE = "memory"

    quantize_experts: Literal["auto", "none", "nf4", "fp8"] = flag(
        "auto",
        "The format in which frozen experts are held in memory. auto keeps the format of a model that was released "
        "quantized, and none dequantizes such a model. nf4 (4-bit QLoRA) and fp8 quantize the experts while they "
        "load.",
        Trait.RESULT,
    )
    load_in_4bit: bool = flag(False, "The same as --quantize_experts nf4. Only the experts are quantized.")
    offload: tuple[str, ...] | None = flag(
        None,
        "What to keep in CPU memory instead of GPU memory: one or more of experts, activations and optimizer. "
        "Offloaded experts must be frozen, and are copied to the GPU one layer ahead. An offloaded optimizer runs "
        "its step on the CPU.",
    )

    def __post_init__(self) -> None:
        if self.load_in_4bit and self.quantize_experts in ("auto", "nf4"):
            self._set("quantize_experts", "nf4")
            self._set("load_in_4bit", False)

    def problems(self) -> Iterator[str]:
        if self.load_in_4bit:
            yield f"--load_in_4bit conflicts with --quantize_experts {self.quantize_experts}. Give one of them."
