"""`verify` passes a right run, in 16 bits too, and catches each planted fault."""

import math
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from moe_kernels import passes
from moe_parallel import UsageError, _compat
from moe_parallel.checkpoint import state
from moe_parallel.cli import args
from moe_parallel.cli.verify import show_verdicts
from moe_parallel.distributed import replicas
from moe_parallel.experts import module
from moe_parallel.export import save as export
from moe_parallel.lora import formats
from moe_parallel.models.moe.structure import find_routers
from moe_parallel.options.commands import VerifyCommand
from moe_parallel.pretrained import load
from moe_parallel.verify import run
from moe_parallel.verify.judge import Verdict
from moe_parallel.verify.reference import Routing
from tests.cli.processes import errors, finish
from tests.ranks import on_ranks
from tests.tiny_models import GRANITE
from tests.train.jobs import EXACT

BF16 = "--load_model_dtype float32 --mixed_precision bf16"


def plant(fault, patch):
    mlp, unpack, read, fetch = module.parallel_expert_mlp, passes.unpack_experts, load.read_box, formats.gather_adapter

    def swapped(model, origin, name, box, out):
        read(model, origin, name, box, out)
        return out.copy_(out.roll(out.shape[1] // 2, 1)) if name.endswith("gate_up_proj") else out

    def unreduced(grad, group, async_op=False):
        grad *= group.size()

    if fault == "scaled":
        patch.setattr(passes, "unpack_experts", lambda experts, backend, scale: unpack(experts, backend, 1.0))
    elif fault == "unreduced":
        patch.setattr(_compat, "FSDP_TAKES_A_MESH_PER_PARAMETER", False)
        patch.setattr(replicas, "dist", SimpleNamespace(all_reduce=unreduced))
    elif fault == "detached":
        patch.setattr(module, "parallel_expert_mlp", lambda x, i, w, *rest: mlp(x, i, w.detach() + 0 * w, *rest))
    elif fault == "swapped":
        patch.setattr(load, "read_box", swapped)
    elif fault == "scrambled":

        def scrambled(*call):
            return ((key, tensor.roll(1, 1) if "experts.lora_B" in key else tensor) for key, tensor in fetch(*call))

        patch.setattr(export, "gather_adapter", scrambled)
    elif fault == "misrouted":
        topk = torch.Tensor.topk

        def without_the_best(scores, k, dim=-1):
            if sys._getframe(1).f_locals.get("self") in routers:
                return tuple(each[:, 1:] for each in topk(scores, k + 1, dim))
            return topk(scores, k, dim)

        routers, shard = [], run.shard_for_run

        def noting(*args):
            routers.extend(find_routers(model := shard(*args)).values())
            return model

        patch.setattr(run, "shard_for_run", noting)
        patch.setattr(torch.Tensor, "topk", without_the_best)
    elif fault == "unrestored":
        patch.setattr(state, "restore", lambda *args, **kwargs: None)


def failures(argv, faults):
    found = {}
    for fault in faults:
        extra = " --use_lora all" * (fault in ("scrambled", "none with LoRA"))
        options = args.parse(VerifyCommand, (argv + extra).split())
        with pytest.MonkeyPatch.context() as patch:
            plant(fault, patch)
            verdicts = run.verify(options.run, torch.device("cpu"), options.shrink, options.steps)
        found[fault] = " ".join(verdict.name for verdict in verdicts if not verdict.passes)
    return found


@pytest.mark.parametrize(
    ("model", "precision"),
    [(None, EXACT), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(None, BF16), (GRANITE, "")])],
)
def test_each_planted_fault_is_caught_and_a_right_run_passes(saved, model, precision):
    argv = (
        f"--model_name_or_path {model or saved('granite')} {precision} --expert_degree 2 --steps 1 --max_seq_length 24"
    )
    faults = ["none", "none with LoRA", "scaled", "detached", "swapped", "scrambled", "unrestored", "misrouted"]
    found = on_ranks(4, failures, argv, ["unreduced"])[0]
    for half in (faults[:4], faults[4:]):  # on a real model, all would pass the time limit of one job
        found |= on_ranks(2, failures, argv, half)[0]
    assert found["none"] == found["none with LoRA"] == ""
    assert all("experts.down_proj" in found[fault] for fault in ("scaled", "unreduced", "swapped")), found
    assert "router" in found["detached"]
    assert found["misrouted"] == "routing"
    assert (found["scrambled"], found["unrestored"].split()[0]) == ("export", "checkpoint")


@pytest.mark.slow
def test_rounding_in_the_router_is_no_false_alarm(saved):
    for seed in range(5):
        argv = f"--model_name_or_path {saved('mixtral')} {BF16} --seed {seed} --max_seq_length 16"
        assert on_ranks(2, failures, argv, ["none"])[0] == {"none": ""}


def test_only_a_near_tie_is_decided_the_other_way():
    scores = torch.tensor([[0.5, 0.3, 0.299, 0.1], [0.5, 0.3, 0.2, 0.1]])
    with Routing() as rounded:
        (scores + 0.001).topk(2)
    with Routing(rounded.scores):
        assert scores.topk(2).indices.tolist() == [[0, 2], [0, 1]]


@pytest.mark.slow
def test_the_command_shrinks_a_model_of_which_there_is_only_a_config(tmp_path):
    AutoConfig.for_model("mixtral").save_pretrained(tmp_path / "model")
    command = ["verify", "--model_name_or_path", tmp_path / "model", "--shrink", "--expert_degree", "2", "--packing"]
    done = finish(sys.executable, "-m", "moe_parallel", *command, "--steps", "2", "--output_dir", tmp_path / "scratch")
    assert (done.returncode, errors(done)) == (0, []), done.stderr
    assert "mlp.experts.gate_up_proj" in done.stdout
    assert not list((tmp_path / "scratch").iterdir())


def with_a_mismatch():
    with pytest.raises(UsageError, match="does not match one process in norm"):
        show_verdicts([Verdict("loss", 0, 1e-4), Verdict("norm", float("inf"), 1e-4)])


def test_no_noise_in_the_reference_lets_a_large_error_pass():
    cases = [(0.3, 1.1), (0.99, 1.1), (math.inf, math.inf), (0.1, math.inf), (0.3, 0.2)]
    assert [Verdict("", *case).word for case in cases] == ["ok", *["UNCLEAR"] * 3, "MISMATCH"]


def test_a_mismatch_fails_on_all_ranks():
    on_ranks(2, with_a_mismatch)
