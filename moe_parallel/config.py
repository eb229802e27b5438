"""How a model is to be parallelized. The command line, the trainers and the Python API each translate into this."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from moe_parallel.distributed import devices
from moe_parallel.distributed.layout import Layout
from moe_parallel.errors import UsageError, either, setting

AC_MODES = ("auto", "selective", "full", "none")
# What a layer can have, from the leanest to the fastest. Only "auto" gives "attention" and "projections".
LAYER_MODES = ("full", "attention", "selective", "projections", "none")
RECOMPUTES_EXPERTS = LAYER_MODES[:2]
RESENDS_TOKENS = (*RECOMPUTES_EXPERTS, "projections")  # in the backward's first all-to-all
FSDP_MODES = ("hooks", "graph")
QUANTIZATIONS = ("auto", "none", "nf4", "fp8")
OFFLOADS = ("experts", "activations", "optimizer")
USUAL_TOKENS = 4096  # of a micro-batch, where the caller gives no number
MOST_CHUNKS = 16


@dataclass(frozen=True, kw_only=True)
class DtypePolicy:
    """The rule that chooses the compute dtype, to which the weights are cast as they are used."""

    compute_dtype: torch.dtype | None = None  # by default the weights' own
    only_if_native: bool = False  # on a device with no instructions for `compute_dtype`, use the default

    def resolve(self, param_dtype: torch.dtype, device: torch.device | None) -> torch.dtype:
        """Return the compute dtype. With no `device`, as in a plan, every dtype counts as native."""

        def is_native(dtype: torch.dtype) -> bool:
            return device is None or devices.has_instructions(device, dtype)

        if self.compute_dtype is not None and (not self.only_if_native or is_native(self.compute_dtype)):
            return self.compute_dtype
        # Emulated 16-bit matmuls are many times slower than fp32 ones.
        return param_dtype if is_native(param_dtype) else torch.float32


class FrozenModels(NamedTuple):
    """The models that share the ranks' memory with the one that trains."""

    has_reference: bool = False  # a copy of the model, or of its adapter
    teacher_bytes: int = 0  # on all ranks of a replica together


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    """The settings of `parallelize_model`: the layout, the dtypes, the kernels and the sizes of the run."""

    layout: Layout = field(default_factory=Layout)
    dtypes: DtypePolicy = field(default_factory=DtypePolicy)

    experts_backend: str = "auto"
    backend_may_fall_back: bool = False  # to "auto", with a warning, where the named one cannot run
    dispatch_chunks: int | Literal["auto"] = "auto"
    activation_checkpointing: str = "auto"
    torch_compile: bool | Literal["auto"] = False  # "auto" compiles where it gains, and checks the result
    compile_backend: Any = None  # torch.compile's. By default inductor.
    fsdp_mode: str = "hooks"
    enable_overlap: bool = False
    inspect_graph: bool = False
    reshard_after_forward: bool = True  # the memory plan may still turn it off
    quantize_experts: str = "auto"
    offload: tuple[str, ...] = ()

    # For the memory plan. With no `max_tokens`, nothing is estimated.
    max_tokens: int | None = None  # in one rank's micro-batch
    max_seqlen: int | None = None  # of an example. With None, a batch may be one square of attention.
    gradient_accumulation_steps: int = 2
    optim: str = "adamw"
    frozen_models: FrozenModels = FrozenModels()  # noqa: RUF009 - it is immutable
    merged_tokens: int | None = None  # the most in a micro-batch, if a step's are merged as far as the memory allows

    # For `torch_compile="auto"`. With none, the run counts as long.
    num_steps: int | None = None
    tokens_per_step: float | None = None  # of one rank, on average

    def __post_init__(self) -> None:
        if (mode := self.activation_checkpointing) not in AC_MODES:
            raise UsageError(f"There is no activation checkpointing mode {mode!r}. Use {either(AC_MODES)}.")
        if self.fsdp_mode not in FSDP_MODES:
            raise UsageError(f"There is no FSDP mode {self.fsdp_mode!r}. Use {either(FSDP_MODES)}.")
        if isinstance(self.torch_compile, str) and self.torch_compile != "auto":
            raise UsageError(f'{setting("torch_compile")} takes True, False or "auto", not {self.torch_compile!r}.')
        chunks = self.dispatch_chunks
        if chunks != "auto" and not (type(chunks) is int and 1 <= chunks <= MOST_CHUNKS):
            raise UsageError(
                f'{setting("dispatch_chunks")} takes "auto" or a whole number from 1 to {MOST_CHUNKS}, not {chunks!r}.'
            )
        graph_mode = setting("fsdp_mode", "graph")
        if self.quantize_experts not in QUANTIZATIONS:
            raise UsageError(
                f"{setting('quantize_experts')} takes {either(QUANTIZATIONS)}, not {self.quantize_experts!r}."
            )
        object.__setattr__(self, "offload", as_offloads(self.offload))
        if "activations" in self.offload and self.uses_simple_fsdp:
            raise UsageError(
                f"{setting('offload', 'activations')} moves activations layer by layer, but {graph_mode} compiles all "
                "layers as one graph. Leave one out."
            )
        if self.enable_overlap and not self.uses_simple_fsdp:
            raise UsageError(
                f"{setting('enable_overlap')} works only with {graph_mode}. Add that setting, or leave it out."
            )
        if self.inspect_graph and not (self.torch_compile is True or self.uses_simple_fsdp):
            raise UsageError(
                f"{setting('inspect_graph')} has no graph to show. "
                f"Add {setting('torch_compile', True)} or {graph_mode}."
            )

    @property
    def uses_simple_fsdp(self) -> bool:
        return self.fsdp_mode == "graph"


def keeps_projection(inputs: int, outputs: int) -> bool:
    """Whether the mode "projections" keeps a matmul's output. A matmul with few inputs, like LoRA's B, is redone."""
    return 8 * inputs > outputs


def as_offloads(given: str | Iterable[str] | None) -> tuple[str, ...]:
    """Parse one or several offload names, which may be separated by commas, and refuse an unknown one."""
    words = given if isinstance(given, Iterable) and not isinstance(given, str) else [given or ""]
    names = {name.strip() for word in words for name in str(word).split(",")} - {"", "none"}
    if unknown := names - set(OFFLOADS):
        raise UsageError(f"{setting('offload')} takes any of {', '.join(OFFLOADS)}, and not {min(unknown)!r}.")
    return tuple(name for name in OFFLOADS if name in names)
