"""flash-linear-attention and causal-conv1d for the simulated card: stand-ins with their contracts, or the real fla.

The stand-ins go token by token, so they share nothing with our chunked scan. Like the real ones they cannot be traced.
"""

import importlib.machinery
import importlib.util
import itertools
import sys
from collections import Counter
from unittest import mock

import torch
import torch.nn.functional as F

CALLS = Counter()


def install_stand_ins(fault=None):
    """A `fault` is "ignores packing", "wrong backward" or "raises"."""

    def scan(q, k, v, g, beta=None, scale=None, use_qk_l2norm_in_kernel=False, cu_seqlens=None, cu_seqlens_cpu=None):
        assert v.is_cuda and q.dtype == k.dtype == v.dtype != torch.float32
        assert cu_seqlens is None or (len(q) == 1 and cu_seqlens.is_cuda and cu_seqlens_cpu.is_cpu)
        assert beta is not None or q.shape[2] == v.shape[2], "simple_gla has no grouped heads"
        if fault == "raises":
            raise RuntimeError("This Triton produces incorrect results on this card.")
        CALLS["scan"] += 1
        if fault == "wrong backward":
            g = g.detach() + 0 * g
        starts = [0] if cu_seqlens is None or fault == "ignores packing" else cu_seqlens_cpu.tolist()
        inputs = [tensor if tensor is None else tensor.cpu().float() for tensor in (q, k, v, g, beta)]
        return _token_by_token(*inputs, scale, use_qk_l2norm_in_kernel, starts).to(v), None

    def convolve(x, weight, bias=None, seq_idx=None, activation=None):
        assert x.is_cuda and activation in (None, "silu", "swish") and 2 <= weight.shape[1] <= 4
        assert x.stride(1) == 1 and x.shape[1] % 8 == x.stride(0) % 8 == x.stride(2) % 8 == 0
        assert seq_idx is None or (seq_idx.dtype == torch.int32 and seq_idx.shape == (len(x), x.shape[2]))
        CALLS["convolution"] += 1
        rows = []
        for number, row in enumerate(x.cpu().float()):
            is_whole = seq_idx is None or fault == "ignores packing"
            lengths = (
                [row.shape[1]] if is_whole else seq_idx[number].cpu().unique_consecutive(return_counts=True)[1].tolist()
            )
            parts = (F.pad(part, (weight.shape[1] - 1, 0)) for part in row.split(lengths, dim=1))
            settings = weight.cpu().float()[:, None], None if bias is None else bias.cpu().float()
            rows.append(torch.cat([F.conv1d(part, *settings, groups=len(row)) for part in parts], dim=1))
        return (F.silu(torch.stack(rows)) if activation else torch.stack(rows)).to(x)

    for name, functions in {
        "fla": {},
        "fla.ops.gated_delta_rule": {"chunk_gated_delta_rule": scan},
        "fla.ops.kda": {"chunk_kda": scan},
        "fla.ops.simple_gla": {"chunk_simple_gla": scan},
        "causal_conv1d": {"causal_conv1d_fn": convolve},
    }.items():
        sys.modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
        vars(sys.modules[name]).update({key: torch.compiler.disable(each) for key, each in functions.items()})


def _token_by_token(q, k, v, g, beta, scale, normalizes, starts):
    q, k = (tensor.repeat_interleave(v.shape[2] // q.shape[2], dim=2) for tensor in (q, k))
    if normalizes:
        q, k = (tensor * (tensor.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for tensor in (q, k))
    q, g = q * (scale or q.shape[3] ** -0.5), g.reshape(*g.shape[:3], -1)
    betas = itertools.repeat(None) if beta is None else beta.unbind(1)
    outputs = []
    for place, (query, key, value, decay, rate) in enumerate(
        zip(*(t.unbind(1) for t in (q, k, v, g)), betas, strict=False)
    ):
        if place in starts:
            state = value.new_zeros(*key.shape, value.shape[2])
        state = state * decay.exp()[..., None]
        if rate is not None:
            value = rate[..., None] * (value - (key[..., None] * state).sum(2))
        state = state + key[..., None] * value[:, :, None]
        outputs.append((query[..., None] * state).sum(2))
    return torch.stack(outputs, dim=1)


class _Index(int):
    """In a compiled kernel, a loop's variable is a tensor."""

    def to(self, dtype):
        return int(self)


def let_the_interpreter_run_fla():
    from triton.runtime import autotuner, interpreter

    tune, launch = autotuner.Autotuner.__init__, interpreter.GridExecutor.__call__

    def with_one_config(self, function, names, configs, *args, **kwargs):
        tune(self, function, names, configs[:1], *args, **kwargs)

    def with_indices(executor, *args, **kwargs):
        with mock.patch.dict(executor.fn.__globals__, range=lambda *ends: map(_Index, range(*ends))):
            CALLS["launch"] += 1
            return launch(executor, *args, **kwargs)

    def with_boolean_mask(builder, pointers, mask, *others, **options):
        """The interpreter takes `True & mask` for integers."""
        return load(builder, pointers, interpreter.TensorHandle(mask.data.astype(bool), mask.dtype), *others, **options)

    load = interpreter.InterpreterBuilder.create_masked_load
    mock.patch.object(interpreter.InterpreterBuilder, "create_masked_load", with_boolean_mask).start()
    mock.patch.object(autotuner.Autotuner, "__init__", with_one_config).start()
    mock.patch.object(interpreter.GridExecutor, "__call__", with_indices).start()
