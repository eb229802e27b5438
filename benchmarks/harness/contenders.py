"""What the benchmark can be asked for, and its contenders."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from moe_parallel.errors import UsageError
from moe_parallel.options.flags import Group, flag
from moe_parallel.options.model import DEFAULT_MODEL

OURS, PADDED = "moe_parallel", "moe_parallel, padded, on the family's own kernels"
CHECKPOINTED, UNCHECKPOINTED, PLAIN_FSDP = "peer", "peer, no checkpointing", "plain FSDP2"


@dataclass(frozen=True, kw_only=True)
class Settings(Group):
    """Compare the speed and memory of moe_parallel with those of its peers."""

    TITLE = "benchmark"

    model_name_or_path: str = flag(
        DEFAULT_MODEL, "A model on the hub or its folder, or mixtral, qwen3 or qwen3.5 for random weights."
    )
    layers: int = flag(6, "Keep the model's first layers.", least=1)
    shrink: int | None = flag(
        None, "Divide the widths and vocabulary of random weights by this. By default 1 on a GPU, and 4 on a CPU."
    )
    dtype: Literal["auto", "bfloat16", "float32"] = flag(
        "auto", "Of every contender. auto is our default, and for the peers bfloat16 only if the device has it."
    )
    lora: bool = flag(False, "Train adapters of rank 16 on the attention and the experts, beside PEFT under FSDP2.")
    torch_compile: bool = flag(False, "Compile our layers.")
    data_path: tuple[str, ...] | None = flag(None, "Anything that training reads. By default the bundled sample.")
    tokenizer: str | None = flag(None, "The model whose tokenizer reads the data, for random weights.")
    padded: bool = flag(False, "Also run our step with padded --rows, and with transformers' own recurrent blocks.")
    ranks: int = flag(2, "Processes, which is also the expert degree. One for each GPU at most.", least=1)
    nodes: int = flag(1, "Put the CPU ranks on one node or on two, each a network namespace.", least=1, most=2)
    link_mbit: float | None = flag(None, "Limit the link that a node's CPU ranks share to this many Mbit/s.", above=0)
    network_mbit: float | None = flag(None, "Limit each direction between two --nodes to this many Mbit/s.", above=0)
    dispatch_chunks: Literal["auto"] | int = flag("auto", "In how many chunks our all-to-alls are pipelined.", least=1)
    tokens: int = flag(1024, "In each rank's row, with every token a target.", least=2)
    multiples: tuple[str, ...] | None = flag(None, "Measure at these multiples of the tokens. By default 1 2 4.")
    rows: int | None = flag(
        None, "In place of full sequences: this many examples a rank, which the peers pad.", least=1
    )
    accumulation: tuple[str, ...] | None = flag(
        None, "Split a rank's --rows into this many micro-batches. Several numbers take turns in a round."
    )
    peer_setting: Literal["best", "grouped_mm", "eager", "compiled"] = flag(
        "best", "transformers' experts, or grouped_mm with compiled layers. best tries each first."
    )
    peers: int = flag(3, "How many to run, of the peer, the peer with no checkpointing and plain FSDP2.", least=0)
    warmup_steps: int = flag(2, "Steps that are not timed.", least=0)
    steps: int = flag(3, "Timed steps in each round.", least=1)
    rounds: int = flag(3, "How often each contender runs.", least=1)

    def problems(self) -> Iterator[str]:
        if self.ranks % self.nodes:
            yield f"--nodes {self.nodes} does not divide --ranks {self.ranks}. Change one of them."
        if self.network_mbit and self.nodes == 1:
            yield "--network_mbit limits the link between nodes. Add --nodes 2, or use --link_mbit."

    @property
    def accumulations(self) -> list[int]:
        words = " ".join(self.accumulation or "1").replace(",", " ").split()
        if not all(word.isdecimal() and int(word) and (self.rows or 1) % int(word) == 0 for word in words):
            raise UsageError(f"--accumulation takes divisors of --rows, which is {self.rows or 1}.")
        return list(map(int, words))

    @property
    def contenders(self) -> list[str]:
        """The names of the contenders to run. Under LoRA the peer is plain FSDP2 already, so it is listed only once."""
        peers = [CHECKPOINTED, UNCHECKPOINTED, *([] if self.lora else [PLAIN_FSDP])][: self.peers]
        return [OURS, *([PADDED] if self.padded else []), *peers]
