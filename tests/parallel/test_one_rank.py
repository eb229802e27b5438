"""On one rank FSDP2 has no work, and the model behaves as it does on several."""

import pytest
import torch
from peft import LoraConfig
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from moe_parallel import causal_lm_loss, load_model
from moe_parallel.data.batching.loader import flatten
from tests.ranks import on_ranks
from tests.reference import load_plain, make_examples

BATCH = flatten(make_examples(4))


def fsdp_work(folder, targets=None, compute_dtype=None):
    config = LoraConfig(r=3, target_modules=targets) if targets else None
    model = load_model(folder, dtype=torch.float32, compute_dtype=compute_dtype, peft_config=config)
    with torch.profiler.profile() as profile:
        causal_lm_loss(model, BATCH)[0].backward()
    assert isinstance(model, FSDPModule)
    assert all(isinstance(p.grad if p.requires_grad else p, DTensor) for p in model.parameters())
    return any("FSDP::all_gather" in event.name or "FSDP::post_backward" in event.name for event in profile.events())


def each_case(folder):
    idle = [fsdp_work(folder), fsdp_work(folder, ["q_proj", "experts"])]
    return idle, [fsdp_work(folder, compute_dtype=torch.bfloat16), fsdp_work(folder, "all-linear")]


def test_fsdp_only_runs_for_a_cast_of_the_dense_weights_and_for_a_routers_adapter(saved):
    assert on_ranks(1, each_case, saved("qwen2")) == [([False, False], [True, True])]


def after_a_failure(folder):
    model, ids = load_model(folder, dtype=torch.float32), BATCH["input_ids"][:, :5]
    parameters = dict(model.named_parameters())
    hook = model.model.layers[1].mlp.register_forward_hook(lambda *call: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(input_ids=ids)
    hook.remove()
    settings = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.eval().generate(ids, **settings), load_plain(folder).eval().generate(ids, **settings))
    assert all(parameter is parameters.pop(name) for name, parameter in model.named_parameters())
    assert not parameters


def test_a_failed_forward_and_a_generation_leave_the_parameters_in_place(saved):
    on_ranks(1, after_a_failure, saved("mixtral"))


def interrupt(*call):
    raise KeyboardInterrupt


def loss_after_an_update(folder, interrupted):
    """The adapters are fp32, so the layers compute with bf16 copies of them."""
    torch.manual_seed(0)
    model = load_model(folder, compute_dtype=torch.bfloat16, peft_config=LoraConfig(target_modules=["v_proj"]))
    if interrupted:
        with model.model.model.layers[1].mlp.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            causal_lm_loss(model, BATCH)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.detach().add_(0.5)
    return causal_lm_loss(model, BATCH)[0].item()


def both_losses(folder):
    return [loss_after_an_update(folder, interrupted) for interrupted in (False, True)]


def test_after_ctrl_c_a_forward_has_the_current_weights(saved):
    [(expected, found)] = on_ranks(1, both_losses, saved("mixtral"))
    assert found == expected
