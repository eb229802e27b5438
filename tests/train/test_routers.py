"""The router z-loss and the bias update are those of one process, at every layout and across a resume."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from moe_parallel import UsageError
from moe_parallel.models.moe.structure import find_routers
from moe_parallel.parallel import compile as compiling
from tests.marks import slow
from tests.ranks import on_ranks
from tests.reference import load_plain, mean_loss
from tests.releases import export_checkpoint, stored
from tests.train.jobs import EXACT, EXAMPLES, job, write_rows

RATE, Z_COEF, LEARNING_RATE, STEPS, BATCH = 0.02, 0.3, 1e-3, 3, 8
FLAGS = f"{EXACT} --shuffle false --max_steps {STEPS} --learning_rate {LEARNING_RATE} --lr_scheduler_type constant "
FLAGS += f"--num_warmup_steps 0 --weight_decay 0 --max_grad_norm 0 --logging_steps 1 --router_z_loss_coef {Z_COEF} "
FLAGS += f"--router_bias_update_rate {RATE} --gradient_accumulation_steps 2"


def skip_without_router_logits(folder):
    if not load_plain(folder)(torch.tensor([[1, 2]]), output_router_logits=True).get("router_logits"):
        pytest.skip("this release of transformers returns no router logits for the family")


def one_process(folder):
    """Return each step's z-loss and norm, and the last biases."""
    model, seen, steps = load_plain(folder), {}, []
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0)
    for name, router in find_routers(model).items():
        router.register_forward_hook(lambda _, args, out, name=name: seen.setdefault(name, []).append(out))
    biases = {name: tensor for name, tensor in model.state_dict().items() if name.endswith("correction_bias")}
    for start in range(0, STEPS * BATCH, BATCH):
        seen.clear()
        loss = mean_loss(model, EXAMPLES[start : start + BATCH])
        z_loss = torch.cat([out[0].logsumexp(-1).flatten() for outs in seen.values() for out in outs]).square().mean()
        (loss + Z_COEF * z_loss).backward()
        steps.append([z_loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf).item()])
        optimizer.step()
        optimizer.zero_grad()
        for bias, outs in zip(biases.values(), seen.values(), strict=True):
            choices = torch.cat([part.flatten() for out in outs for part in out if part.dtype == torch.int64])
            load = choices.bincount(minlength=bias.numel()).float()
            bias += RATE * (load.mean() - load).sign()
    return steps, biases


def job_with_no_code_generation(*args):
    mock.patch.object(compiling, "DEFAULT_BACKEND", "aot_eager").start()
    return job(*args)


def assert_as_one_process(folder, out, lines):
    steps, biases = one_process(folder)
    found = [[line["z_loss"], line["grad_norm"]] for line in lines if "z_loss" in line]
    torch.testing.assert_close(found, steps[-len(found) :], rtol=1e-4, atol=0)
    exported, before = load_plain(out).state_dict(), load_plain(folder).state_dict()
    torch.testing.assert_close({name: exported[name] for name in biases}, biases, rtol=0, atol=1e-6)
    assert not any(torch.equal(bias, before[name]) for name, bias in biases.items())


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("deepseek", 2, "--per_device_train_batch_size 4 --context_degree 2"),
        slow("deepseek", 1, "--per_device_train_batch_size 4 --activation_checkpointing full"),
        slow("deepseek", 2, "--per_device_train_batch_size 4 --tensor_degree 2"),
        slow("deepseek", 4, "--per_device_train_batch_size 2 --tensor_degree 2 --sequence_parallel"),
        slow("nemotron", 4, "--per_device_train_batch_size 1 --balance_experts True"),
        slow("deepseek", 2, "--per_device_train_batch_size 2 --torch_compile True"),
        slow("ernie", 2, "--per_device_train_batch_size 2 --fsdp_mode graph"),
    ],
)
def test_both_are_those_of_one_process(saved, tmp_path, name, ranks, flags):
    skip_without_router_logits(saved(name))
    lines, _ = on_ranks(
        ranks,
        job_with_no_code_generation,
        saved(name),
        write_rows(tmp_path / "rows"),
        tmp_path / "out",
        f"{FLAGS} {flags}",
    )[0]
    assert_as_one_process(saved(name), tmp_path / "out", lines)


def train_and_resume(folder, scratch):
    flags = f"{FLAGS} --per_device_train_batch_size 2"
    job(folder, scratch / "rows", scratch / "first", f"{flags} --save_steps 2 --save_model false")
    return job(
        folder, scratch / "rows", scratch / "out", f"{flags} --resume_from_checkpoint {scratch}/first/checkpoint-2"
    )


@pytest.mark.parametrize("name", ["ernie", slow("deepseek")])  # a frozen parameter, and a buffer
def test_a_resumed_run_goes_on_from_the_updated_biases(saved, tmp_path, name):
    skip_without_router_logits(saved(name))
    write_rows(tmp_path / "rows")
    lines, _ = on_ranks(2, train_and_resume, saved(name), tmp_path)[0]
    assert [line["step"] for line in lines if "step" in line] == [3]
    assert_as_one_process(saved(name), tmp_path / "out", lines)


def refusals(folders, scratch):
    for name, flags, message in [
        ("mixtral", "--router_bias_update_rate 0.1", "no balancing bias"),
        ("deepseek", "--router_bias_update_rate 0.1 --use_lora all", "an adapter cannot hold"),
        ("gemma4", "--router_z_loss_coef 0.1", "does not return its router logits"),
        ("dense", "--router_z_loss_coef 0.1", "has no routers"),
    ]:
        with pytest.raises(UsageError, match=message):
            job(folders[name], scratch / "rows", scratch / "out", flags)
    job(folders["deepseek"], scratch / "rows", scratch / "out", f"{EXACT} --max_steps 1")


def test_they_are_off_by_default_and_refused_where_they_would_do_nothing(saved, tmp_path):
    write_rows(tmp_path / "rows")
    on_ranks(1, refusals, {name: saved(name) for name in ("mixtral", "deepseek", "gemma4", "dense")}, tmp_path)
    key = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert torch.equal(*(load_file(f"{each}/model.safetensors")[key] for each in (saved("deepseek"), tmp_path / "out")))


def turn_on_at_a_resume(folder, scratch):
    flags = f"{EXACT} --save_steps 1 --save_model false"
    job(folder, scratch / "rows", scratch / "out", f"{flags} --max_steps 1")
    flags += f" --max_steps 2 --resume_from_checkpoint True --router_bias_update_rate {RATE}"
    job(folder, scratch / "rows", scratch / "out", flags)
    export_checkpoint(scratch / "out/checkpoint-2", scratch / "export")


@pytest.mark.slow
def test_the_update_may_begin_at_a_resume(saved, tmp_path):
    write_rows(tmp_path / "rows")
    on_ranks(1, turn_on_at_a_resume, saved("ernie"), tmp_path)
    before, after = (stored(each) for each in (saved("ernie"), tmp_path / "export"))
    changes = [(after[key] - before[key]).abs().max().item() for key in before if key.endswith("correction_bias")]
    assert changes == pytest.approx([RATE, RATE], rel=1e-3)


def test_probabilities_that_a_model_returns_as_its_router_logits_get_no_second_softmax(saved, tmp_path):
    skip_without_router_logits(saved("gemma4"))
    flags = f"{EXACT} --max_steps 1 --shuffle false --router_aux_loss_coef 1 --per_device_train_batch_size 1"
    [((line, _), _)] = on_ranks(1, job, saved("gemma4"), write_rows(tmp_path / "rows"), tmp_path / "out", flags)
    model, logits = load_plain(saved("gemma4")), []
    for router in find_routers(model).values():
        router.proj.register_forward_hook(lambda _, args, out: logits.append(out))
    mean_loss(model, EXAMPLES[:1])
    assert line["aux_loss"] == pytest.approx(load_balancing_loss_func(tuple(logits), 4, 2).item(), rel=1e-4)
