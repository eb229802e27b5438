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
        "Expert-parallel (EP) size: shards each layer's experts. By default as many of a node's ranks as the experts "
        "allow, or of all ranks if the model does not fit so. 1 is plain FSDP2.",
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
    dispatch_chunks: Literal["auto"] | int = flag(
        "auto",
        "Pipeline the experts' all-to-alls in this many chunks of the tokens, so that one chunk travels while another "
        "is computed. It is at most 16, and auto takes 1 where chunks would not pay.",
        least=1,
        most=16,
    )
    balance_experts: Literal["auto"] | bool = flag(
        "auto",
        "Expert load balancing (EPLB). auto places the experts on ranks by the load that the steps count, and again "
        "when it drifts. True places them once, by extra forwards over the first batches.",
    )
    ddp_timeout: float = flag(
        1800, "Timeout of a collective in seconds, once training has begun.", above=0, below=2**31
    )

    def problems(self) -> Iterator[str]:
        if self.balance_experts is True and self.use_tp_sharding:
            yield "Under --use_tp_sharding the load is even already. Leave --balance_experts out."


@dataclass(frozen=True, kw_only=True)
class KernelOptions(Group):
    TITLE = "kernels"

    experts_backend: Literal["auto", "grouped_mm", "triton", "scattermoe", "megablocks"] = flag(
        "auto", "The experts' kernels. The named backend runs, or the run is refused."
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
    inspect_graph: bool = flag(False, "Print the collectives of each compiled graph.")
    mixed_precision: Literal["auto", "bf16", "no"] | bool = flag(
        "auto",
        "Compute in bf16 over float32 weights: auto or True where the device has bf16 instructions, bf16 always, and "
        "no or False never.",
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
        "How frozen experts are stored. auto keeps a quantized release's own format, none dequantizes it, and nf4 "
        "(QLoRA) and fp8 quantize them as they load.",
        Trait.RESULT,
    )
    load_in_4bit: bool = flag(False, "The same as quantize_experts nf4.")
    offload: tuple[str, ...] | None = flag(
        None,
        "Keep any of these in host memory: experts, which must be frozen and are streamed a layer ahead; activations; "
        "optimizer, whose step then runs on the host.",
    )

    def __post_init__(self) -> None:
        if self.load_in_4bit and self.quantize_experts in ("auto", "nf4"):
            self._set("quantize_experts", "nf4")
            self._set("load_in_4bit", False)

    def problems(self) -> Iterator[str]:
        if self.load_in_4bit:
            yield f"--load_in_4bit conflicts with --quantize_experts {self.quantize_experts}. Give one of them."
