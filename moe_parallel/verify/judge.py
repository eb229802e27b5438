"""The reference of `moe-parallel verify`, and the error that it allows.

The reference runs in fp32, with the experts that our run chose. If our run computes in 16 bits, the reference also runs
in 16 bits. The difference between its two results is its own rounding error, and our error may be a multiple of that.
Our choices of experts must match the reference's, except in near-ties. If our choices cannot be replayed, the reference
runs once more with every near-tie decided the other way.
"""

import contextlib
import copy
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from peft.utils import CONFIG_NAME
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel
from transformers.utils import logging

from moe_parallel import _compat
from moe_parallel.data.examples import Example
from moe_parallel.data.images.processor import Images
from moe_parallel.distributed.devices import free_memory
from moe_parallel.distributed.shards import local
from moe_parallel.errors import UsageError, logger
from moe_parallel.lora.formats import write_adapter
from moe_parallel.models.adapted import is_adapted
from moe_parallel.models.build import auto_class
from moe_parallel.models.layers import find_towers
from moe_parallel.models.moe.frozen import logical_parameters
from moe_parallel.models.vocabulary import token_layers
from moe_parallel.models.wrappers import ADAPTER, Model, base_frozen_weights, is_remote, unwrap
from moe_parallel.options.lora import LoraOptions
from moe_parallel.planner.memory_plan import GIB
from moe_parallel.pretrained.adapter import Adapter
from moe_parallel.pretrained.build import build_config
from moe_parallel.pretrained.files import read_config
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.spec import spec_of
from moe_parallel.routing.replay import NotReplayable, replaying
from moe_parallel.state import get_state
from moe_parallel.verify.quantized import as_floats, dequantizing, round_trip
from moe_parallel.verify.reference import Routing, kind_of, relative_errors, summed_loss

_EXACT = 1e-4
_MOST = 0.4  # however noisy the reference is, since half or twice a gradient must never pass
_ROUNDINGS, _FLIPS = 3.0, 1.5
_TIES = 4.0  # two scores may each be off by the largest rounding error, and ours by more than the reference's

_Run = Callable[[Model], dict[str, Any]]
_Noises = list[tuple[float, dict[str, float]]]  # each with the multiple of it that is allowed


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
    def __init__(
        self,
        sharded: Model,
        options: LoraOptions,
        tf32: bool,
        given: Adapter | None,
        adapter_folder: Path,
        images: Images | None,
    ) -> None:
        """Load the reference model in each precision.

        Under LoRA with no `given` adapter, PEFT makes an adapter with no zeros in it, which is written to
        `adapter_folder` for the run to start from.
        """
        self.sharded, self.state = sharded, get_state(sharded)
        self.spec = spec_of(sharded)
        assert self.spec.dtype is not None
        self.trust, self.stored = is_remote(unwrap(sharded)), self.spec.dtype
        self.layers = unwrap(sharded).config.get_text_config().num_hidden_layers
        rounds = tf32 and self.state.device.type == "cuda" and self.state.compute_dtype == torch.float32
        dtypes = {torch.float32, torch.bfloat16 if rounds else self.state.compute_dtype}
        of_adapters = getattr(torch, options.lora_dtype)
        self.floor = max(_EXACT, *(torch.finfo(dtype).eps for dtype in (self.stored, of_adapters, *dtypes)))
        # Its weights in each precision, with their gradients.
        needed = sum(p.numel() * (1 + p.requires_grad) for p in logical_parameters(sharded)) * sum(
            d.itemsize for d in dtypes
        )
        if needed > (
            free := free_memory(self.state.device) - 4 * sum(local(p).nbytes for p in self.sharded.parameters())
        ):
            raise UsageError(
                f"The reference needs {needed / GIB:.1f} GiB on rank 0, but only {free / GIB:.1f} GiB are free. Pass "
                "--shrink, or keep fewer layers with --truncate_model_for_debug, and leave out any trained adapter."
            )
        self.source = as_floats(sharded, self.spec.configs, adapter_folder.with_name("dequantized"))
        self.changed: dict[int, Tensor] = {}  # which values a step has changed, by the reference's tensor's address
        self.whole, self.images = bool(find_towers(sharded)), images
        self.adapter: str | Path | None = adapter_folder if is_adapted(self.sharded) else None
        if given and not given.is_converted:
            self.adapter = Path(str(given.weights.repo.file(CONFIG_NAME))).parent
        elif given:  # PEFT does not read its form
            adapter_folder.mkdir()
            write_adapter(given.config, {key: view.read() for key, view in given.tensors.items()}, adapter_folder)
        elif self.adapter:
            _write_random_adapter(
                self._base(torch.float32), self.sharded.peft_config[ADAPTER], of_adapters, adapter_folder
            )
        self.models = [
            self._adapted(self._base(dtype), self.adapter).to(self.state.device)
            for dtype in sorted(dtypes, key=lambda d: -d.itemsize)
        ]
        self.worst: dict[str, Verdict] = {}

    def step(
        self, ours: dict[str, Any], examples: Sequence[Example], scale: float, choices: list[Tensor] | None
    ) -> None:
        """Run the same step on the reference, and record the errors of our loss, gradient norm and gradients.

        `choices` are the experts that our run chose for each example, if they could be recorded.
        """

        def run(model: Model) -> dict[str, Any]:
            return _step(model, examples, self.images, ours["grads"], scale)

        try:
            exact, noises = self._with_our_routing(run, choices) if choices else self._with_flipped_ties(run)
        except NotReplayable:
            logger.info(
                "This model's routing cannot be replayed, so every near-tie between two experts' scores widens the "
                "allowed error."
            )
            exact, noises = self._with_flipped_ties(run)
        allowed: dict[str, float] = defaultdict(float)
        for factor, errors in noises:
            for name, error in errors.items():
                allowed[kind_of(name)] = max(allowed[kind_of(name)], factor * error)
        for name, error in relative_errors(ours, exact).items():
            self._note(Verdict(kind := kind_of(name), error, self.floor + allowed[kind]))

    def _note(self, new: Verdict) -> None:
        self.worst[new.name] = max(
            new, self.worst.get(new.name, new), key=lambda v: (not v.passes, v.error / v.allowed)
        )

    def _with_our_routing(self, run: _Run, choices: list[Tensor]) -> tuple[dict[str, Any], _Noises]:
        results, compared = [], []
        for model in self.models:
            with replaying(model, choices) as replay:
                replay.comparisons = {}
                results.append(run(model))
            compared.append(
                {key: [*map(torch.cat, zip(*each, strict=True))] for key, each in replay.comparisons.items()}
            )
        for key, (best, gap) in compared[0].items():
            size = float(best.abs().nan_to_num(0, 0).max()) or 1
            rounding = float((compared[-1][key][0] - best).abs().nan_to_num(0, 0).max())
            self._note(Verdict("routing", float(gap.nan_to_num(0).max()) / size, self.floor + _TIES * rounding / size))
        return results[0], [(_ROUNDINGS, relative_errors(result, results[0])) for result in results[1:]]

    def _with_flipped_ties(self, run: _Run) -> tuple[dict[str, Any], _Noises]:
        with Routing() as routing:
            exact = run(self.models[0])
        noises = []
        for model in self.models[1:]:
            with Routing() as routing:
                noises.append((_ROUNDINGS, relative_errors(run(model), exact)))
        if routing.scores:
            with Routing(routing.scores):
                noises.append((_FLIPS, relative_errors(run(self.models[0]), exact)))
        return exact, noises

    @torch.no_grad()
    def take_weights(self, weights: dict[str, Tensor]) -> None:
        for model in self.models:
            for name, tensor in _trainable(model).items():
                if name in weights:
                    if model is self.models[0]:
                        is_new = tensor.cpu() != weights[name].cpu()
                        self.changed[tensor.data_ptr()] = is_new | self.changed.get(tensor.data_ptr(), False)
                    tensor.copy_(weights[name])

    def verdicts(self) -> list[Verdict]:
        return sorted(self.worst.values(), key=lambda verdict: (verdict.name not in ("loss", "norm"), verdict.name))

    def export(self, folder: Path) -> Verdict:
        """Check that the export, loaded by plain transformers or PEFT, has exactly the reference's last weights.

        A value that no step has changed may be the source's own, which the run and the reference have rounded.
        """
        expected = self.models[0].state_dict()
        del self.models[1:]
        self.models[0].zero_grad()
        loaded = (
            self._adapted(self._base(torch.float32), folder) if self.adapter else self._load(Repo(str(folder)), None)
        )
        found = loaded.state_dict()
        fits = {name: name in found and found[name].shape == tensor.shape for name, tensor in expected.items()}

        def change(name: str) -> float:
            value, is_changed = found[name].cpu(), self.changed.get(expected[name].data_ptr(), torch.tensor(False))
            exact, rounded = (
                (form.float() - expected[name].float().cpu()).abs() for form in (value, value.to(self.stored))
            )
            return float(exact.where(is_changed, exact.minimum(rounded)).nan_to_num(1).max())

        changes = [change(name) if fits[name] else 1.0 for name, tensor in expected.items() if tensor.numel()]
        return Verdict("export", max(changes), 0)

    def merged(self, folder: Path, merge_base: str) -> Verdict:
        """Compare the merged export with PEFT's own merge, relative to the size of the deltas.

        This consumes the reference, so call it last.
        """
        before, found = self._base(torch.float32).state_dict(), self._load(Repo(str(folder)), None).state_dict()
        expected = self.models.pop().merge_and_unload().cpu().state_dict()
        if merge_base == "original":
            original = self._base(torch.float32, as_trained=False).state_dict()
            found = {name: tensor - original[name] + before[name] for name, tensor in found.items()}
        moved = [name for name in expected if not torch.equal(expected[name], before[name])]
        errors = ((found[n] - expected[n]).norm() / (expected[n] - before[n]).norm() for n in moved)
        return Verdict("merged export", float(max(errors, default=math.inf)), 10 * _EXACT)

    def _base(self, dtype: torch.dtype, as_trained: bool = True) -> PreTrainedModel:
        config = build_config(dataclasses.replace(self.spec, num_layers=self.layers, uses_own_code=self.trust))
        model = self._load(self.source, config, self.stored if dtype == torch.float32 else dtype)
        _add_tokens(model, self.spec.new_tokens)
        if as_trained:
            round_trip(model, base_frozen_weights(self.sharded), self.state.device)
        if dtype == torch.float32:
            for parameter in model.parameters():
                parameter.data = parameter.data.float()
        return model

    def _load(self, repo: Repo, config: PretrainedConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
        options["use_kernels"] = False  # the reference is the family's own code, and needs no download
        config = dequantizing(config or read_config(repo, self.trust), repo)
        with quiet_transformers():
            return auto_class(config, self.whole).from_pretrained(
                repo.name, revision=repo.revision or "main", config=config, trust_remote_code=self.trust, **options
            )

    @staticmethod
    def _adapted(model: Model, adapter: Any) -> Model:
        return (PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model).eval()


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence transformers in this block. It would list every weight of the layers that were truncated."""
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(before)


@torch.no_grad()
def _add_tokens(model: PreTrainedModel, ids: Sequence[int]) -> None:
    """Resize the embeddings with transformers' own method, and set each new row to the mean of the earlier rows."""
    if not ids:
        return
    size = len(model.get_input_embeddings().weight)
    model.resize_token_embeddings(max(size, ids[-1] + 1), mean_resizing=False)
    for layer in token_layers(model).values():
        weight, bias = cast(Tensor, layer.weight), getattr(layer, "bias", None)
        weight[list(ids)] = weight[: min(size, ids[0])].double().mean(0).float().to(weight.dtype)
        if bias is not None:
            bias[size:] = bias[:size].double().mean()


def _write_random_adapter(model: Model, config: LoraConfig, dtype: torch.dtype, folder: Path) -> None:
    torch.manual_seed(0)
    adapted = get_peft_model(model, dataclasses.replace(copy.deepcopy(config), lora_dropout=0.0))
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.02)
            if "lora_" in name:  # so that the run loads it with no rounding
                parameter.copy_(parameter.to(dtype))
    # PEFT shortens a long list of names, to some that it would take for the experts' when it loads them.
    adapted.peft_config[ADAPTER].target_modules = set(config.target_modules)
    adapted.save_pretrained(str(folder), save_embedding_layers=False)


def _trainable(model: Model) -> dict[str, Tensor]:
    named = dict(model.named_parameters())
    return (
        get_peft_model_state_dict(model, named, save_embedding_layers=False) if isinstance(model, PeftModel) else named
    )


def _step(
    model: Model, examples: Sequence[Example], images: Images | None, names: Iterable[str], scale: float
) -> dict[str, Any]:
    model.zero_grad()
    loss, targets = 0.0, max(sum(example.num_targets for example in examples), 1)
    for example in examples:
        inputs = images.inputs_for(example.images, torch.tensor(example.input_ids)[None]) if images else {}
        share = summed_loss(model, example, **inputs) / targets
        # Under the replay's mode autograd adds up out of place, and each expert makes a gradient for the whole stack.
        with _compat.outside_dispatch_modes():
            (share * scale).backward()
        loss += float(share.detach())
    tensors = {name: p for name, p in _trainable(model).items() if name in names or isinstance(model, PeftModel)}
    grads = {
        name: (torch.zeros_like(p) if p.grad is None else p.grad).float().cpu() / scale for name, p in tensors.items()
    }
    norm = math.sqrt(sum(float(grad.double().square().sum()) for grad in grads.values()))
    return {"loss": loss, "norm": norm, "grads": grads}
