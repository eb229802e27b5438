"""Measure how much of an expert adapter survives a merge into a quantized release, for each way of rounding.

It makes a release of the model in each format, trains an adapter of the experts alone on it, and merges that with
export_quantization="source". The releases and the adapters stay in --folder, and a second run reuses them.
"""

import argparse
import contextlib
import gc
import json
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import torch
from peft import LoraConfig
from torch import Tensor
from transformers import AutoTokenizer

from moe_parallel import causal_lm_loss, load_model, save_pretrained
from moe_parallel.export import rounding
from moe_parallel.models.wrappers import Model

Batch = dict[str, Tensor]
HELD_OUT, UNRELATED_TOKENS = 32, 1024


def to_nearest(tuned: Tensor, update: Tensor, scales: Any, grid: rounding.Grid, uniform: Tensor) -> Tensor:
    return grid.nearest(rounding.in_units(tuned, scales, grid)).values


def at_random(tuned: Tensor, update: Tensor, scales: Any, grid: rounding.Grid, uniform: Tensor) -> Tensor:
    units = rounding.in_units(tuned, scales, grid)
    values, gaps = grid.nearest(units)
    return values + gaps.copysign(units - values) * (uniform * gaps < (units - values).abs())


ROUNDINGS: dict[str, Callable[..., Tensor]] = {
    "ours": rounding.keep_update,
    "nearest": to_nearest,
    "stochastic": at_random,
}


def read_examples(path: Path, tokenizer: Any, numbers: slice) -> list[Batch]:
    """Return each of these rows of GSM8K as a batch of one chat, whose answer is the target."""
    batches = []
    for row in map(json.loads, path.read_text().splitlines()[numbers]):
        asked = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        answer = [*tokenizer(row["answer"], add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
        batches.append(
            {"input_ids": torch.tensor([prompt + answer]), "labels": torch.tensor([[-100] * len(prompt) + answer])}
        )
    return batches


def load(folder: Path, **settings: Any) -> Model:
    gc.collect()  # the hooks of an earlier model refer to it
    return load_model(folder, quantize_experts="none", activation_checkpointing="none", **settings)


def train(release: Path, examples: list[Batch], adapters: dict[int, Path]) -> None:
    """Take a step on each example, and save the adapter after each of the given numbers of steps."""
    lora = LoraConfig(r=16, lora_alpha=32, target_modules=[], target_parameters=["gate_up_proj", "down_proj"])
    torch.manual_seed(0)
    model = load(release, peft_config=lora)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-4, fused=True)
    for step, batch in enumerate(examples[: max(adapters)], 1):
        torch.div(*causal_lm_loss(model, batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in adapters:
            save_pretrained(model, adapters[step])


@torch.no_grad()
def judge(model: Model, held_out: list[Batch], unrelated: Tensor) -> tuple[float, Tensor]:
    """Return the held-out loss, and the log-probabilities on the unrelated text."""
    lengths = [batch["input_ids"].shape[1] for batch in held_out]
    packed = {name: torch.cat([batch[name] for batch in held_out], dim=1) for name in held_out[0]}
    packed["position_ids"] = torch.cat(list(map(torch.arange, lengths)))[None]
    loss = torch.div(*causal_lm_loss(model.eval(), packed))
    return float(loss), model(unrelated).logits.float().log_softmax(-1)


def measure(arguments: argparse.Namespace, method: str) -> Iterator[str]:
    """Yield the table's rows for one format."""
    tokenizer = AutoTokenizer.from_pretrained(arguments.model_name_or_path)
    held_out = read_examples(arguments.data_path, tokenizer, slice(-HELD_OUT, None))
    unrelated = tokenizer(topics["execmodel"], return_tensors="pt")["input_ids"][:, :UNRELATED_TOKENS]
    release, merged = arguments.folder / method, arguments.folder / f"{method}-merged"
    adapters = {steps: arguments.folder / f"{method}-adapter-{steps}" for steps in arguments.steps}
    if not (release / "config.json").exists():
        save_pretrained(load(arguments.model_name_or_path), release, export_quantization=method)
    if not all(map(Path.exists, adapters.values())):
        train(release, read_examples(arguments.data_path, tokenizer, slice(max(adapters))), adapters)

    base = judge(load(release), held_out, unrelated)[0] if arguments.roundings else 0
    for steps, adapter in adapters.items() if arguments.roundings else ():
        model = load(release, adapter_name_or_path=adapter)
        unmerged, expected = judge(model, held_out, unrelated)
        for name in arguments.roundings:
            started = time.perf_counter()
            with mock.patch.object(rounding, "keep_update", ROUNDINGS[name]):
                save_pretrained(model, merged, merge_lora=True, export_quantization="source")
            seconds = time.perf_counter() - started
            loss, actual = judge(load(merged), held_out, unrelated)
            divergence = float((expected.exp() * (expected - actual)).sum(-1).mean())
            figures = f"{base:.3f} | {unmerged:.3f} | {loss:.3f} | {(base - loss) / (base - unmerged):.1%}"
            yield f"| {method} | {steps} | {name} | {figures} | {divergence:.4f} | {seconds:.0f} |"
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(merged)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data_path", type=Path, required=True, help="GSM8K as JSON lines")
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--model_name_or_path", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--formats", nargs="+", default=["mxfp4", "int4", "nvfp4", "fp8"])
    parser.add_argument("--steps", nargs="+", type=int, default=[30, 200])
    parser.add_argument("--roundings", nargs="*", default=["ours", "nearest"], choices=ROUNDINGS)
    arguments = parser.parse_args()
    print("| format | steps | rounding | base's loss | unmerged | merged | gain kept | KL from unmerged | seconds |")
    print("|---" * 9 + "|")
    for method in arguments.formats:
        for row in measure(arguments, method):
            print(row, flush=True)


if __name__ == "__main__":
    main()
