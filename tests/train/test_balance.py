"""Placing experts by their load changes where they are and nothing else, and the load is in the metrics."""

import json
import math
from unittest import mock

import pytest
import torch

from moe_parallel import Layout, load_model
from moe_parallel.cli import args
from moe_parallel.experts.load_balance import default_owners, imbalance, rebalanced, slots_of
from moe_parallel.models.moe.find import find_experts
from moe_parallel.options.run import Options
from moe_parallel.train import expert_balancer
from moe_parallel.train.expert_balancer import ExpertBalancer
from moe_parallel.verify.run import verify
from tests.compiling import use_backend
from tests.ranks import on_ranks
from tests.reference import load_plain, whole
from tests.train.jobs import EXACT, EXAMPLES, job, write_rows
from tests.train.resuming import history, stopped_job, weights


@pytest.mark.parametrize(("experts", "ranks"), [(32, 8), (30, 4), (6, 4), (64, 2)])
def test_a_placement_is_even_and_moves_only_what_it_must(experts, ranks):
    torch.manual_seed(experts)
    topics = torch.randn(8, experts) + 0.3 * torch.randn(experts)
    choices = (topics[torch.randint(8, (4000,))] + torch.randn(4000, experts)).topk(min(4, experts // 2)).indices
    before, load = default_owners(experts, ranks), choices.flatten().bincount(minlength=experts).double()
    owners = rebalanced(before, load, ranks, 0.0)
    assert torch.equal(owners.sort().values, before)
    slots, stays = slots_of(owners, ranks), owners == before
    assert (sorted(slots.tolist()), before[slots].tolist()) == (list(range(experts)), owners.tolist())
    assert torch.equal(slots[stays], torch.arange(experts)[stays])
    assert imbalance(load, owners, ranks) <= min(imbalance(load, before, ranks), 1.08 if experts > 6 else 2)


def verified(argv):
    return [v for v in verify(args.parse(Options, argv.split()), torch.device("cpu"), False, 2) if not v.passes]


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("qwen2", "--expert_degree 4"),
        pytest.param("gpt_oss", "--expert_degree 2 --use_lora all", marks=pytest.mark.slow),
        pytest.param("granite", "--expert_degree 2 --tensor_degree 2 --sequence_parallel", marks=pytest.mark.slow),
    ],
)
def test_gradients_still_match_one_process(saved, family, extra):
    assert on_ranks(4, verified, f"--model_name_or_path {saved(family)} {EXACT} --balance_experts {extra}")[0] == []


def moved(folder):
    model = load_model(folder, Layout(), dtype=torch.float32)
    balancer = ExpertBalancer(model, torch.optim.SGD(model.parameters()))
    weight = model.model.layers[0].mlp.experts.down_proj
    before = whole(weight)
    balancer.place([[1, 0, 1, 0]] * 2)
    assert torch.equal(whole(weight), before[[3, 1, 2, 0]])
    with pytest.raises(RuntimeError, match="placed by their load"):
        model.state_dict()
    with balancer.original_order():
        assert torch.equal(whole(model.state_dict()["model.layers.0.mlp.experts.down_proj"]), before)


def test_no_state_dict_has_experts_out_of_order(saved):
    on_ranks(2, moved, saved("mixtral"))


def four_runs(source, data, scratch):
    extra = f"{EXACT} --max_steps 4 --learning_rate 1e-3 --per_device_train_batch_size 2 --resume_from_checkpoint True"
    job(source, data, scratch / "plain", f"{extra} --balance_experts False")
    notices = job(source, data, scratch / "placed", f"{extra} --balance_experts")[1]
    for name, then in (("kept", "--balance_experts"), ("dropped", "--expert_degree 1")):
        stopped_job(2, source, data, scratch / name, f"{extra} --balance_experts")
        job(source, data, scratch / name, f"{extra} {then}")
    return notices


@pytest.mark.slow
def test_a_placed_run_is_the_same_run_and_resumes_under_any_placement(saved, tmp_path):
    notices = on_ranks(2, four_runs, saved("granite"), write_rows(tmp_path / "rows"), tmp_path)[0]
    assert "Before the training the experts are placed by" in notices
    placement = json.loads((tmp_path / "kept/checkpoint-2/checkpoint.json").read_text())["state"]["extra"]["placement"]
    assert any(owners != sorted(owners) for owners in placement["owners"])
    torch.testing.assert_close(weights(tmp_path / "kept"), weights(tmp_path / "placed"), rtol=0, atol=0)
    for name in ("placed", "dropped"):
        torch.testing.assert_close(history(tmp_path / name), history(tmp_path / "plain"), rtol=1e-5, atol=0)
        torch.testing.assert_close(weights(tmp_path / name), weights(tmp_path / "plain"), rtol=0, atol=5e-5)


def test_experts_move_only_for_a_gain():
    owners = default_owners(8, 2)
    nearly_even, drifted = torch.tensor([10.0] * 7 + [11]), torch.tensor([30.0, 30, 10, 10, 10, 10, 10, 10])
    assert torch.equal(rebalanced(owners, nearly_even, 2, 0.03), owners)
    after = rebalanced(owners, drifted, 2, 0.03)
    assert (imbalance(drifted, after, 2), int((after != owners).sum())) == (1, 2)


def automatic_runs(source, data, scratch):
    mock.patch.object(expert_balancer, "_LEAST_CHOICES", 20).start()
    mock.patch.object(expert_balancer, "_LEAST_GAIN", 0.005).start()
    extra = f"{EXACT} --max_steps 6 --learning_rate 1e-3 --per_device_train_batch_size 2 --resume_from_checkpoint True"
    job(source, data, scratch / "plain", f"{extra} --balance_experts False")
    notices = job(source, data, scratch / "auto", extra)[1]
    stopped_job(3, source, data, scratch / "resumed", extra)
    return notices, job(source, data, scratch / "resumed", extra)[1]


@pytest.mark.slow
def test_auto_follows_the_load_and_resumes_bit_for_bit(saved, tmp_path):
    notices, resumed = on_ranks(2, automatic_runs, saved("granite"), write_rows(tmp_path / "rows"), tmp_path)[0]
    *earlier, last = (line for line in notices.splitlines() if "placed by their load" in line)
    # The last move goes by counts from both sides of the checkpoint.
    assert earlier
    assert "After step 4" in last
    assert last in resumed
    assert history(tmp_path / "resumed") == history(tmp_path / "auto")
    torch.testing.assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "auto"), rtol=0, atol=0)
    torch.testing.assert_close(history(tmp_path / "auto"), history(tmp_path / "plain"), rtol=1e-5, atol=0)
    torch.testing.assert_close(weights(tmp_path / "auto"), weights(tmp_path / "plain"), rtol=0, atol=5e-5)


def compiled_job(*args):
    use_backend()
    return job(*args)


@pytest.mark.parametrize(
    "extra",
    [
        "--activation_checkpointing full",
        *(pytest.param(f, marks=pytest.mark.slow) for f in ("--torch_compile", "--fsdp_mode graph")),
    ],
)
def test_the_load_in_the_metrics_is_that_of_the_routers(saved, tmp_path, extra):
    folder, rows = saved("sixty"), EXAMPLES[:4]
    plain, counts = load_plain(folder), torch.zeros(2, 60)
    layers = list(find_experts(plain).values())

    def count(experts, args):
        counts[layers.index(experts)] += args[1].flatten().bincount(minlength=60)

    for experts in layers:
        experts.register_forward_pre_hook(count)
    for row in rows:
        plain(input_ids=torch.tensor(row.input_ids)[None])
    extra += f" {EXACT} --per_device_train_batch_size 2"
    (line, _), _ = on_ranks(2, compiled_job, folder, write_rows(tmp_path / "rows", rows), tmp_path / "out", extra)[0]
    shares = counts / counts.sum(1, keepdim=True)
    assert line["expert_load_imbalance"] == pytest.approx(2 * shares.view(2, 2, 30).sum(2).amax(1).mean().item())
    assert line["dead_experts"] == (counts == 0).sum() > 0
    assert line["routing_entropy"] == pytest.approx(torch.special.entr(shares).sum(1).mean().item() / math.log(60))
    torch.testing.assert_close(
        torch.tensor(json.loads((tmp_path / "out/expert_load.json").read_text())), 60 * shares, rtol=0, atol=1e-3
    )
