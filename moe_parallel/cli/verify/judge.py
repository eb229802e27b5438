"""The reference of `moe-parallel verify`, and the error that it allows.

It runs in fp32. Where the run computes in 16 bits it also runs in those, and the difference is its own rounding error.
It then runs once more with every near-tie in a router decided the other way. We may be off by a multiple of the larger.
"""

import contextlib
import copy
import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from torch import Tensor
from transformers import FineGrainedFP8Config, Mxfp4Config, PretrainedConfig, PreTrainedModel
from transformers.utils import logging

from moe_parallel.checkpoint.hf.dequantize import FP8_SCALES
from moe_parallel.checkpoint.hf.files import read_config
from moe_parallel.checkpoint.hf.weights import HFWeights
from moe_parallel.cli.verify.reference import Routing, kind_of, relative_errors, summed_loss
from moe_parallel.data.examples import Example
from moe_parallel.distributed.devices import free_memory
from moe_parallel.distributed.shards import local
from moe_parallel.errors import UsageError
from moe_parallel.experts.lora import ADAPTER
from moe_parallel.lora.formats import Adapter, write_adapter
from moe_parallel.models.build import auto_class, truncate
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.planner.memory_plan import GIB
from moe_parallel.state import get_state, is_adapted
from moe_parallel.train.options import Options

_EXACT = 1e-4
_MOST = 0.4  # however noisy the reference is, since half or twice a gradient must never pass
_ROUNDINGS, _FLIPS = 3.0, 1.5


class Verdict(NamedTuple):
    name: str
    error: float
    allowed: float

    @property
    def passes(self) -> bool:
        return self.error <= min(self.allowed, _MOST) and math.isfinite(self.allowed)

    @property
    def word(self) -> str:
        return "ok" if self.passes else "UNCLEAR" if self.error <= self.allowed else "MISMATCH"


class Judge:
    def __init__(self, sharded: Model, options: Options, given: Adapter | None, adapter_folder: Path) -> None:
        """Under LoRA, PEFT makes an adapter with no zeros in it and writes that for the run to start from."""
        self.sharded, self.state = sharded, get_state(sharded)
        self.trust, self.stored = options.trust_remote_code, getattr(torch, options.load_model_dtype)
        rounds = options.tf32 and self.state.device.type == "cuda" and self.state.compute_dtype == torch.float32
        dtypes = {torch.float32, torch.bfloat16 if rounds else self.state.compute_dtype}
        self.floor = max(_EXACT, torch.finfo(self.stored).eps, *(torch.finfo(dtype).eps for dtype in dtypes))
        # Its weights in each precision, with their gradients.
        needed = sum(p.numel() * (1 + p.requires_grad) for p in self.sharded.parameters()) * sum(
            d.itemsize for d in dtypes
        )
        if needed > (
            free := free_memory(self.state.device) - 4 * sum(local(p).nbytes for p in self.sharded.parameters())
        ):
            raise UsageError(
                f"The reference needs {needed / GIB:.1f} GiB on rank 0, and {free / GIB:.1f} are left. "
                "Pass --shrink or fewer layers as --truncate_model_for_debug, and no trained adapter."
            )
        self.whole = given is not None and given.needs_towers
        self.adapter: str | Path | None = adapter_folder if is_adapted(self.sharded) else None
        if given and not given.is_converted:
            self.adapter = given.weights.name
        elif given:  # PEFT does not read its form
            adapter_folder.mkdir()
            write_adapter(given.config, {key: view.read() for key, view in given.tensors.items()}, adapter_folder)
        elif self.adapter:
            _write_random_adapter(self._base(torch.float32), self.sharded.peft_config[ADAPTER], adapter_folder)
        self.models = [
            self._adapted(self._base(dtype), self.adapter).to(self.state.device)
            for dtype in sorted(dtypes, key=lambda d: -d.itemsize)
        ]
        self.worst: dict[str, Verdict] = {}

    def step(self, ours: dict[str, Any], examples: Sequence[Example], scale: float) -> None:
        def run(model: Model, routing: Routing) -> dict[str, Any]:
            with routing:
                return _step(model, examples, ours["grads"], scale)

        exact = run(self.models[0], routing := Routing())
        noises = []
        for model in self.models[1:]:
            noises.append((_ROUNDINGS, relative_errors(run(model, routing := Routing()), exact)))
        if routing.scores:
            noises.append((_FLIPS, relative_errors(run(self.models[0], Routing(routing.scores)), exact)))
        allowed: dict[str, float] = defaultdict(float)
        for factor, errors in noises:
            for name, error in errors.items():
                allowed[kind_of(name)] = max(allowed[kind_of(name)], factor * error)
        for name, error in relative_errors(ours, exact).items():
            new = Verdict(kind := kind_of(name), error, self.floor + allowed[kind])
            self.worst[kind] = max(new, self.worst.get(kind, new), key=lambda v: (not v.passes, v.error / v.allowed))

    @torch.no_grad()
    def take_weights(self, weights: dict[str, Tensor]) -> None:
        for model in self.models:
            for name, tensor in _trainable(model).items():
                if name in weights:
                    tensor.copy_(weights[name])

    def verdicts(self) -> list[Verdict]:
        return sorted(self.worst.values(), key=lambda verdict: (verdict.name not in ("loss", "norm"), verdict.name))

    def export(self, folder: Path) -> Verdict:
        """As plain transformers or PEFT loads it, it must have exactly the reference's last weights."""
        expected = self.models[0].state_dict()
        del self.models[1:]
        self.models[0].zero_grad()
        loaded = self._adapted(self._base(torch.float32), folder) if self.adapter else self._load(str(folder), None)
        found = loaded.state_dict()
        fits = {name: name in found and found[name].shape == tensor.shape for name, tensor in expected.items()}
        changes = [
            float((found[name].float().cpu() - tensor.float().cpu()).abs().nan_to_num(1).max()) if fits[name] else 1.0
            for name, tensor in expected.items()
            if tensor.numel()
        ]
        return Verdict("export", max(changes), 0)

    def merged(self, folder: Path) -> Verdict:
        """Against PEFT's own merge, by the size of the deltas. This is the reference's last use."""
        before, found = self._base(torch.float32).state_dict(), self._load(str(folder), None).state_dict()
        expected = self.models.pop().merge_and_unload().cpu().state_dict()
        moved = [name for name in expected if not torch.equal(expected[name], before[name])]
        errors = ((found[n] - expected[n]).norm() / (expected[n] - before[n]).norm() for n in moved)
        return Verdict("merged export", float(max(errors, default=math.inf)), 10 * _EXACT)

    def _base(self, dtype: torch.dtype) -> PreTrainedModel:
        config = read_config(str(self.state.source), self.trust)
        truncate(config, unwrap(self.sharded).config.get_text_config().num_hidden_layers)
        model = self._load(str(self.state.source), config, self.stored if dtype == torch.float32 else dtype)
        if dtype == torch.float32:
            for parameter in model.parameters():
                parameter.data = parameter.data.float()
        return model

    def _load(self, name: str, config: PretrainedConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
        config = config or read_config(name, self.trust)
        with quiet_transformers():
            return auto_class(config, self.whole).from_pretrained(
                name, config=config, trust_remote_code=self.trust, **options | _dequantizing(name)
            )

    @staticmethod
    def _adapted(model: Model, adapter: Any) -> Model:
        return (PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model).eval()


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """It would list every weight of the layers that were cut."""
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(before)


def _dequantizing(name: str) -> dict[str, Any]:
    scales = HFWeights(name).scales.values()
    if not scales:
        return {}
    method = FineGrainedFP8Config if any(key.endswith(FP8_SCALES) for key in scales) else Mxfp4Config
    return {"quantization_config": method(dequantize=True)}


def _write_random_adapter(model: Model, config: LoraConfig, folder: Path) -> None:
    torch.manual_seed(0)
    adapted = get_peft_model(model, dataclasses.replace(copy.deepcopy(config), lora_dropout=0.0))
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.02)
    # PEFT shortens a long list of names, to some that it would take for the experts' when it loads them.
    adapted.peft_config[ADAPTER].target_modules = set(config.target_modules)
    adapted.save_pretrained(str(folder), save_embedding_layers=False)


def _trainable(model: Model) -> dict[str, Tensor]:
    named = dict(model.named_parameters())
    return (
        get_peft_model_state_dict(model, named, save_embedding_layers=False) if isinstance(model, PeftModel) else named
    )


def _step(model: Model, examples: Sequence[Example], names: Iterable[str], scale: float) -> dict[str, Any]:
    model.zero_grad()
    loss, targets = 0.0, max(sum(example.num_targets for example in examples), 1)
    for example in examples:
        share = summed_loss(model, example) / targets
        (share * scale).backward()
        loss += float(share.detach())
    tensors = {name: p for name, p in _trainable(model).items() if name in names or isinstance(model, PeftModel)}
    grads = {
        name: (torch.zeros_like(p) if p.grad is None else p.grad).float().cpu() / scale for name, p in tensors.items()
    }
    norm = math.sqrt(sum(float(grad.double().square().sum()) for grad in grads.values()))
    return {"loss": loss, "norm": norm, "grads": grads}
