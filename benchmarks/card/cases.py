"""The cases of gpu.py, in the order in which they run."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

PARTS = (1, 2, 3, 4, 5, 6)
# Each backend and each peer, and the package that it needs beside ours.
BACKENDS = {"grouped_mm": None, "triton": None, "scattermoe": "scattermoe", "megablocks": "stk"}
PEERS = {"transformers": None, "scattermoe": "scattermoe", "liger": "liger_kernel"}
# Examples on a rank, and the tokens of each.
BATCHES = {"8x512": (8, 512), "4k": (1, 4096), "8k": (1, 8192), "4x4k": (4, 4096), "16k": (1, 16384)}
_SECONDS_ON_A_CPU = 900

SMALL_CARD_TOKENS = 2048
SMALL_ADAPTERS: dict[str, Any] = {"lora_r": 8, "lora_dtype": "bfloat16"}
_NF4, _STREAMED = {"quantize_experts": "nf4"}, {"offload": ("experts",)}
# LoRA over quantized experts: each case's model, its ranks, a card's GiB, and its flags beside SMALL_ADAPTERS.
SMALL_CARDS: dict[str, tuple[str, int, float, dict[str, Any]]] = {
    "qwen3-nf4-24gb": ("qwen3", 1, 23.6, _NF4),
    "gpt-oss-24gb": ("gpt-oss", 1, 23.6, {}),
    "qwen3-nf4-12gb": ("qwen3", 1, 11.6, _NF4 | _STREAMED),
    "gpt-oss-12gb": ("gpt-oss", 1, 11.6, _STREAMED),
    "gpt-oss-120b-h100": ("gpt-oss-120b", 1, 79.6, {}),
    "qwen3-235b-nf4-4-h100": ("qwen3-235b", 4, 79.6, _NF4),
    "qwen3-nf4-all-offloaded": ("qwen3", 1, 11.6, _NF4 | {"offload": ("experts", "activations", "optimizer")}),
    "qwen3-fp8-8-bit-adamw": ("qwen3", 1, 47.4, {"quantize_experts": "fp8", "optim": "adamw_8bit"}),
}
_LONG = {"offload": ("experts", "activations")}
# The same for one long example, with its tokens and the host's GiB after those.
LONG_EXAMPLES: dict[str, tuple[str, int, float, dict[str, Any], int, int]] = {
    "gpt-oss-24gb-128k": ("gpt-oss", 1, 23.6, _LONG, 131072, 59),
    "qwen3-nf4-24gb-64k": ("qwen3", 1, 23.6, _NF4 | _LONG, 65536, 59),
    "gpt-oss-h100-512k": ("gpt-oss", 1, 79.6, {"offload": ("activations",)}, 524288, 119),
}


@dataclass(frozen=True)
class Case:
    name: str
    part: int
    function: str  # in gpu_worker.FUNCTIONS
    settings: dict[str, Any]
    seconds: float = 120
    package: str | None = None
    is_peer: bool = False  # whose failure is none of ours
    repeats_a_size: bool = False  # at toy sizes it would be another case once more


def list_cases(tiny: bool, kernel_tokens: int) -> list[Case]:
    cases = [*_headline(), *_checks(), *_other_steps(), *_other_families(), *_small_cards(), *_peers(kernel_tokens)]
    return [
        dataclasses.replace(
            case, settings=case.settings | {"tiny": tiny}, seconds=_SECONDS_ON_A_CPU if tiny else case.seconds
        )
        for case in cases
        if not (tiny and case.repeats_a_size)
    ]


def _step(part: int, model: str, batch: str, trains: str, layers: str = "eager", backend: str = "auto") -> Case:
    examples, length = BATCHES[batch]
    settings = {"model": model, "examples": examples, "length": length, "lora": trains == "lora"}
    settings |= {"compiled": {"eager": False, "compiled": True, "default": "auto"}[layers], "backend": backend}
    return Case(
        f"{model}-{batch}-{trains}-{layers}" + ("" if backend == "auto" else f"-{backend}"),
        part,
        "our_steps",
        settings,
        seconds=120 if layers == "eager" else 180,
        package=BACKENDS.get(backend),
        repeats_a_size=batch != "4k" and layers != "default",
    )


def _headline() -> Iterator[Case]:
    yield _step(1, "qwen3", "4x4k", "full", "default")
    one_gpu = {"model": "qwen3", "examples": 1, "length": 4096, "layers": 8}
    yield Case("one-gpu-lora", 1, "our_steps", one_gpu | {"lora": True, "ranks": 1, "compiled": "auto"}, seconds=180)
    for name, checkpointing in (("one-gpu-lora-peft", False), ("one-gpu-lora-peft-checkpointed", True)):
        yield Case(name, 1, "peft_steps", one_gpu | {"checkpointing": checkpointing}, is_peer=True)
    yield Case("script-over-nccl", 1, "script_run", {})
    yield Case("attention-kernels", 1, "attention_kernels", {})
    yield Case("tiles-qwen3", 1, "tile_configs", {"model": "qwen3", "tokens": 16384, "quantized": False})
    yield from (_step(1, "qwen3", "4x4k", "full", backend=backend) for backend in ("triton", "grouped_mm"))


def _checks() -> Iterator[Case]:
    yield Case("gpu-tests", 2, "gpu_tests", {}, seconds=300)
    yield from (Case(f"{model}-verify", 2, "verify_shrunk", {"model": model}) for model in ("gpt-oss", "qwen3.5"))


def _other_steps() -> Iterator[Case]:
    # On a larger card, this is the headline with the recompute that an H100 needs.
    headline = _step(3, "qwen3", "4x4k", "full", "default")
    settings = headline.settings | {"card_gib": 79.2}
    yield dataclasses.replace(headline, name=f"{headline.name}-80gb", settings=settings, repeats_a_size=True)
    # One card has no transfers to hide, so these show what the chunks cost.
    for chunks in (1, 4):
        settings = headline.settings | {"flags": {"dispatch_chunks": chunks}}
        yield dataclasses.replace(
            headline, name=f"{headline.name}-{chunks}-chunks", settings=settings, repeats_a_size=True
        )
    yield from (_step(3, "qwen3", "4k", trains) for trains in ("full", "lora"))
    yield _step(3, "qwen3", "16k", "full")
    yield from (_step(3, "qwen3", "4k", trains, "compiled") for trains in ("full", "lora"))


def _peers(tokens: int) -> Iterator[Case]:
    for model in ("qwen3", "mixtral", "gpt-oss"):
        for is_peer, packages in ((False, BACKENDS), (True, PEERS)):
            for contender, package in packages.items():
                name = f"kernels-{model}-{'peer' if is_peer else 'ours'}-{contender}"
                settings = {"model": model, "contender": contender, "is_peer": is_peer, "tokens": tokens}
                yield Case(name, 6, "kernels", settings, 90, package, is_peer, repeats_a_size=model != "qwen3")


def _other_families() -> Iterator[Case]:
    for batch, trains in (("4k", "full"), ("4k", "lora"), ("8x512", "full")):
        yield from (_step(4, model, batch, trains) for model in ("gpt-oss", "qwen3.5"))


def _small_cards() -> Iterator[Case]:
    yield Case("tiles-gpt-oss-mxfp4", 5, "tile_configs", {"model": "gpt-oss", "tokens": 2048, "quantized": True})
    for name, (model, ranks, card_gib, flags) in SMALL_CARDS.items():
        settings = {"model": model, "examples": 1, "length": SMALL_CARD_TOKENS, "lora": True, "ranks": ranks}
        settings |= {"flags": SMALL_ADAPTERS | flags, "card_gib": card_gib}
        package = "bitsandbytes" if {"nf4", "adamw_8bit"} & set(map(str, flags.values())) else None
        yield Case(name, 5, "our_steps", settings, package=package, repeats_a_size=not name.endswith("24gb"))
