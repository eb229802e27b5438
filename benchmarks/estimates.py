"""`moe-parallel plan`'s estimates beside what a step really allocates and sends.

    torchrun --nproc_per_node 2 benchmarks/estimates.py FLAGS    # real ranks
    python benchmarks/estimates.py --fake_ranks 16 FLAGS         # one rank of many, with fake tensors
    python benchmarks/estimates.py --kept_on_ranks 8 FLAGS       # one rank of many on a GPU: what its layers keep

FLAGS are those of train. The examples are `max_seq_length` random tokens. With fake tensors the routing is even, and
the loss takes a GPU's path. The norms are the family's own, and the experts' kernels' temporaries are not seen.
"""

import contextlib
import dataclasses
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from harness import loopback, memory
from harness.random_weights import fill_randomly, random_loader
from harness.sharding import shard_by_options
from torch._C import DispatchKey, DispatchKeySet
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moe_parallel import _compat
from moe_parallel.apply import settle_dtypes
from moe_parallel.cli import args
from moe_parallel.config import DtypePolicy
from moe_parallel.distributed.process_group import gather_objects, join_process_group
from moe_parallel.distributed.shards import local
from moe_parallel.errors import is_main_process
from moe_parallel.experts import dispatch
from moe_parallel.experts.plan import chunk_shares
from moe_parallel.loading import load_pretrained
from moe_parallel.loss import causal_lm, chunks, head, linear_head
from moe_parallel.loss.logit_transform import LogitTransform
from moe_parallel.models.attention import packed as attention
from moe_parallel.models.layers import find_layers
from moe_parallel.models.packing.apply import packing_state
from moe_parallel.models.wrappers import unwrap
from moe_parallel.options.flags import Group, flag
from moe_parallel.options.run import Options
from moe_parallel.parallel import activation_checkpoint
from moe_parallel.parallel.fsdp import reshard
from moe_parallel.planner import memory as estimate
from moe_parallel.planner.activations import routed_tokens
from moe_parallel.planner.memory_plan import memory_plan_of
from moe_parallel.planner.profile import ModelProfile, Workload, ranks_per_token
from moe_parallel.planner.traffic import traffic
from moe_parallel.pretrained.files import has_local_weights
from moe_parallel.pretrained.frozen_experts import released_formats
from moe_parallel.state import get_state
from moe_parallel.train.launch.ranks import run_rank
from moe_parallel.train.model.trainable import build_trainable, resolve_run
from moe_parallel.train.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class Settings(Group):
    """Compare the estimates with a step."""

    TITLE = "benchmark"

    fake_ranks: int | None = flag(None, "Trace one rank of this many, with fake tensors.")
    kept_on_ranks: int | None = flag(None, "Run a forward as rank 0 of this many, with random weights.")
    run: Options = dataclasses.field(default_factory=Options)


class SentBytes(TorchDispatchMode):
    """A dispatch mode that counts the bytes that this rank sends, in the same way as `traffic` does.

    Reductions and gathers are counted as a ring algorithm, and an all-to-all token by token.
    """

    total = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = str(func).split(".")[1]
        if func.namespace == "moe_parallel" and name.startswith(("dispatch", "plan")):  # its all-to-alls are inside
            with self:
                return func.redispatch(DispatchKeySet(DispatchKey.CPU), *args, **kwargs or {})
        if func.namespace == "_c10d_functional" and name == "all_to_all_single":
            rank = _compat.group_named(args[3]).rank()
            self.total += (sum(args[2]) - args[2][rank]) * args[0].shape[1] * args[0].element_size()
        elif name == "alltoall_base_" and args[4]:
            rank = dist.ProcessGroup.unbox(args[2]).rank()
            self.total += (sum(args[4]) - args[4][rank]) * args[1].shape[1] * args[1].element_size()
        elif func.namespace == "c10d" and name != "recv_":
            ranks = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject))).size()
            size = max(
                t.nbytes for arg in args[:2] for t in (arg if isinstance(arg, list) else [arg]) if torch.is_tensor(t)
            )
            self.total += size if name == "send" else size * (ranks - 1) / ranks * (2 if name == "allreduce_" else 1)
        return func(*args, **kwargs or {})


class LiveBytes(TorchDispatchMode):
    """A dispatch mode that tracks the live bytes in the storages of all operations' results, and their peak."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.total = self.peak = 0
        for tensor in tensors:
            self.note(tensor.untyped_storage())

    def note(self, storage: Any) -> Any:
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self._drop, id(storage))
        self.total += storage.nbytes() - self.sizes.get(id(storage), 0)
        self.sizes[id(storage)], self.peak = storage.nbytes(), max(self.peak, self.total)
        return storage

    def _drop(self, key: int) -> None:
        self.total -= self.sizes.pop(key)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if type(tensor) is FakeTensor:
                self.note(tensor.untyped_storage())
        return result


def prepare(options: Options, device: torch.device, device_type: str) -> tuple[Any, ModelProfile, Workload]:
    trainable, length = resolve_run(options), options.data.sequence_length
    tokens = length * options.batches.per_device_train_batch_size
    # The estimate is of eager layers.
    options = options.changed(torch_compile=options.kernels.torch_compile is True)
    model = shard_by_options(options, None, device, max_tokens=tokens, max_seqlen=length)
    whole, name = build_trainable(trainable), trainable.spec.configs
    state = get_state(model)
    plan = memory_plan_of(model)
    assert plan is not None
    settle_dtypes(whole, getattr(torch, options.model.load_model_dtype), state.compute_dtype)
    workload = Workload.of(state.config, dist.get_world_size(), state.compute_dtype, device_type)
    workload = dataclasses.replace(workload, has_fast_scans=packing_state(model).has_fast_scans)
    released = released_formats(whole, name, from_config=not has_local_weights(name))
    return model, ModelProfile(whole, released), plan.applied_to(workload)


def measure(options: Options, device: torch.device, counts_sent: bool = True) -> dict[str, tuple[float, float]]:
    """Return the estimated and the measured peak memory of the fullest rank, and the mean bytes that a rank sends.

    The bytes sent are left out unless `counts_sent`. Counting them takes a dispatch mode, under which torch cannot
    differentiate a model family's own activation function.
    """
    memory.return_freed_memory()
    model, profile, run = prepare(options, device, device.type)
    load_pretrained(model)
    # The routing must stay as it is, or a CPU would make kernels for new shapes in the step that is measured.
    trainer = Trainer(model, options.changed(learning_rate=0.0, learning_rates=None, balance_experts=False))
    sizes = (
        options.batches.per_device_train_batch_size,
        options.data.sequence_length,
        options.batches.gradient_accumulation_steps,
    )
    step, sent = next(iter(random_loader(model, *sizes))), SentBytes()
    with sent if counts_sent else contextlib.nullcontext():
        trainer.train_step(step)
    moments = [
        tensor for state in trainer.optimizer.state.values() for tensor in state.values() if torch.is_tensor(tensor)
    ]
    state = sum(local(tensor).nbytes for tensor in (*model.parameters(), *moments) if tensor.device == device)
    if stream := get_state(model).weight_stream:
        stream.forget()
    before = memory.reset_peak(device)
    trainer.train_step(step)
    peak = state + memory.peak(device) - before
    results = {"peak": (float(estimate.estimate(profile, run).peak), max(gather_objects(peak)))}
    if counts_sent:
        results["sent"] = sum(flow.sent for flow in traffic(profile, run)), float(np.mean(gather_objects(sent.total)))
    return results


def measure_kept(options: Options, device: torch.device) -> dict[str, tuple[float, float]]:
    """Return the estimated and the measured bytes that the layers keep for the backward on a GPU.

    The measurement subtracts what the layers keep for a batch of 2 tokens.
    """
    model, profile, run = prepare(options, device, device.type)
    model, readings = fill_randomly(model), []
    layers = find_layers(model)
    layers[0].register_forward_pre_hook(lambda *call: readings.append(memory.in_use(device)))
    layers[-1].register_forward_hook(lambda *call: readings.append(memory.in_use(device)))

    def added(examples: int, length: int) -> int:
        batch = next(iter(random_loader(model, examples, length))).batches[0]
        # With no targets, the head takes no time.
        causal_lm.causal_lm_loss(
            model, causal_lm.model_inputs(batch) | {"labels": torch.full_like(batch["labels"], -100)}
        )
        reshard(model)
        return readings[-1] - readings[-2]

    weights = added(1, 2)  # that FSDP2 has gathered
    found = added(options.batches.per_device_train_batch_size, options.data.sequence_length) - weights
    return {"kept": (estimate.estimate(profile, run).activations, found)}


def trace(options: Options, ranks: int) -> dict[str, tuple[float, float]]:
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    with (
        mock.patch("moe_parallel.planner.defaults.usable_bytes", return_value=2**50),
        mock.patch.object(estimate.Memory, "fits", lambda needs, usable: usable == 2**50),
        mock.patch.object(DtypePolicy, "resolve", return_value=torch.bfloat16),
    ):
        model, profile, run = prepare(options, torch.device("cpu"), "cuda")
    profile.fuses_norms = False
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    with fake, _without_data(model, profile, run):
        model.to_empty(device="cpu")
        ids = torch.zeros(1, run.tokens, dtype=torch.int64)
        moments = [torch.empty_like(local(p)) for p in model.parameters() if p.requires_grad for _ in range(2)]
        live, resize = LiveBytes([*map(local, model.parameters()), *moments]), torch.UntypedStorage.resize_
        # FSDP2 frees and refills its gathered weights in place.
        with live, mock.patch.object(torch.UntypedStorage, "resize_", lambda s, size: live.note(resize(s, size))):
            for _ in range(run.accumulation):
                causal_lm.causal_lm_loss(model, {"input_ids": ids, "labels": ids})[0].backward()
    return {"peak": (estimate.estimate(profile, run).peak, live.peak)}


@contextlib.contextmanager
def _without_data(model: Any, profile: ModelProfile, run: Workload) -> Iterator[None]:
    """Replace everything that reads a tensor's values with a stand-in, and apply a GPU's settings, in this block."""
    layer_sizes = next(
        (layer_sizes for layer_sizes in profile.layer_sizes if layer_sizes.experts), profile.layer_sizes[0]
    )

    def even_totals(sizes: Any) -> list[int]:
        tokens, chunks = routed_tokens(run), chunk_shares(len(sizes))
        rows, pairs = tokens * ranks_per_token(layer_sizes, run.layout), tokens * layer_sizes.top_k
        pairs *= (run.layout.expert or 1) if run.layout.split_experts else 1
        return [int(share * total) for share in chunks for total in (rows, rows, pairs)]

    def kernel_block(logits: torch.Tensor, *settings: Any) -> Any:
        by_token = logits.new_empty(len(logits), dtype=torch.float32)
        return SimpleNamespace(logsumexp=by_token, of_target=by_token, top=by_token, gradient=lambda logsumexp: logits)

    def aliases(*pair: Any) -> bool:
        return all(type(t) is FakeTensor for t in pair) and pair[0].untyped_storage() is pair[1].untyped_storage()

    cu_seqlens = torch.zeros(2, dtype=torch.int32)
    mask = attention.PackedMask(cu_seqlens, cu_seqlens, None, None, of_length=lambda length: None)
    attention.wrap_attention(unwrap(model))
    head.TRANSFORMS[model] = LogitTransform()
    with (
        mock.patch.object(dispatch, "_totals_of", even_totals),
        mock.patch.dict(attention._MASKS._global_mapping, {"moe_parallel_sdpa": lambda **settings: mask}),
        mock.patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None),
        mock.patch.object(torch.Tensor, "nonzero", lambda tensor: torch.zeros(len(tensor), 1, dtype=torch.int64)),
        mock.patch.object(activation_checkpoint, "_aliases", aliases),
        mock.patch.object(chunks, "fused", SimpleNamespace(fuses=lambda rows: True)),
        mock.patch.object(linear_head, "fused", SimpleNamespace(fuses=lambda rows: True)),
        mock.patch.object(linear_head._KernelBlock, "of", kernel_block),
        mock.patch.object(linear_head, "_multiply_into", lambda *matrices, add: None),
        mock.patch.object(chunks, "logits_at_a_time", lambda _, *size: estimate.logits_at_a_time("cuda", *size)),
        mock.patch.object(linear_head, "CPU_BLOCK_COLUMNS", 2**30),
    ):
        yield


def show(results: dict[str, tuple[float, float]]) -> None:
    if not is_main_process():
        return
    for name, (estimated, found) in results.items():
        print(
            f"{name}: estimated {estimated / 2**30:.3f} GiB, found {found / 2**30:.3f}: {estimated / (found or 1):.3f}"
        )


if __name__ == "__main__":
    settings = args.parse(Settings, sys.argv[1:])
    if settings.fake_ranks:
        show(trace(settings.run, settings.fake_ranks))
    elif settings.kept_on_ranks:
        loopback.join_as_rank_zero(settings.kept_on_ranks)
        show(measure_kept(settings.run, join_process_group()))
    else:
        run_rank(lambda device: show(measure(settings.run, device)))
