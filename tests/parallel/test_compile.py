"""Compiled layers: their graphs, their gradients, and what they repeat."""

import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig

from moe_kernels import LoRA
from moe_parallel import Layout, causal_lm_loss, clip_grad_norm_, load_model
from moe_parallel.data.batching.loader import Loader, flatten
from moe_parallel.data.batching.packing import Unpacked
from moe_parallel.errors import MoeParallelWarning
from moe_parallel.experts.lora import ExpertLoRA
from moe_parallel.parallel import compile as compiling
from moe_parallel.parallel.compile import compiler_of, count_compilations
from moe_parallel.parallel.fsdp import reshard
from moe_parallel.planner import defaults
from moe_parallel.planner.gpus import GPUS
from moe_parallel.train import trainer
from moe_parallel.train.step import accumulate_gradients
from tests.compiling import without_code_generation
from tests.marks import slow
from tests.parallel.work import assert_work, count_work
from tests.ranks import gpus_up_to, on_gpus, on_ranks
from tests.reference import assert_same_steps, finish_step, load_plain, make_examples
from tests.train.jobs import EXACT, job, write_rows

# Five steps an epoch, of which the last leaves one rank with no row.
EXAMPLES = make_examples(25)


def load(folder, backend, lora=False, degree=2, dropout=0.0, **options):
    mock.patch.object(compiling, "DEFAULT_BACKEND", backend).start()
    torch.manual_seed(0)
    config = (
        LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False, lora_dropout=dropout) if lora else None
    )
    options |= {"dtype": torch.float32, "peft_config": config, "torch_compile": backend is not None}
    return load_model(folder, Layout(expert=degree), **options)


def ten_steps(model, aux_coef, flat):
    loader = Loader(Unpacked(EXAMPLES), 3, 1, dist.get_rank(), dist.get_world_size(), True, 0, flat)
    losses = (accumulate_gradients(model, step, aux_coef).sum() for _, step in zip(range(10), loader, strict=False))
    return [finish_step(model, loss, clip_grad_norm_) for loss in losses]


def compiled_beside_eager(folder, mode, backend, lora=False, chunks=1, aux_coef=0.0, degree=2, flat=True):
    options = {"activation_checkpointing": mode, "dispatch_chunks": chunks}
    eager, model = (load(folder, name, lora, degree, **options) for name in (None, backend))
    assert list(model.state_dict()) == list(eager.state_dict())
    expected = ten_steps(eager, aux_coef, flat)
    with warnings.catch_warnings(action="error" if flat else "ignore", category=MoeParallelWarning):
        assert_same_steps(ten_steps(model, aux_coef, flat), expected, 1e-4 if backend == "inductor" else 2e-5)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return graphs, count_work(model)


@pytest.mark.parametrize(
    ("family", "mode", "backend", "options"),
    [
        ("mixtral", "full", "aot_eager", {"chunks": 2}),
        slow("granite", "selective", "aot_eager", {"lora": True}),
        slow("qwen2", "none", "aot_eager", {"lora": True}),
        slow("qwen3", "selective", "aot_eager", {"aux_coef": 0.5}),
        slow("mixtral", "full", "aot_eager", {"flat": False}),
        slow("granite", "selective", "inductor", {"chunks": 2}),
        slow("mixtral", "full", "inductor", {"lora": True, "chunks": 2}),
    ],
    ids=str,
)
def test_like_layers_share_one_graph_that_ten_steps_do_not_recompile(saved, family, mode, backend, options):
    for graphs, work in on_ranks(2, compiled_beside_eager, saved(family), mode, backend, **options):
        # Qwen3 has a dense layer too. A padded batch of one row has a graph of its own.
        assert graphs == (2 if family == "qwen3" or not options.get("flat", True) else 1)
        assert_work(work, mode, layers=3 if family == "qwen3" else 2, chunks=options.get("chunks", 1))


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "degree", "mode"), [(4, 2, "selective"), (3, 3, "full"), (2, 1, "full")])
def test_replicas_ranks_with_no_expert_and_plain_fsdp_compile_too(saved, ranks, degree, mode):
    results = on_ranks(ranks, compiled_beside_eager, saved("mixtral"), mode, "aot_eager", degree=degree, aux_coef=0.1)
    assert [graphs for graphs, _ in results] == [1] * ranks


def one_rank_cannot_compile(folder):
    def step(model):
        (loss := causal_lm_loss(model, flatten(EXAMPLES[:3]))[0]).backward()
        return [finish_step(model, loss, clip_grad_norm_)]

    def broken(graph, inputs, **options):
        raise OSError("no C++ compiler")

    eager, model = (
        load(folder, name, activation_checkpointing="full") for name in (None, broken if dist.get_rank() else "eager")
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same_steps(step(model), step(eager))
        mock.patch.object(model.model.layers[1].post_attention_layernorm, "forward", lambda x: x).start()
        model.model.layers[1].post_attention_layernorm.requires_grad_(False)
        causal_lm_loss(model, flatten(EXAMPLES[:3]))
    return [str(warning.message) for warning in caught if "compile" in str(warning.message)]


def test_a_late_recompile_and_a_fallback_are_reported_with_their_reasons(saved):
    [recompiled], [failed] = on_ranks(2, one_rank_cannot_compile, saved("mixtral"))
    assert "compiled again" in recompiled
    assert "post_attention_layernorm" in recompiled
    assert failed.startswith("Rank 1: torch_compile failed, so the layers run eagerly")
    assert "no C++ compiler" in failed


def noisy_steps(folder):
    steps = []
    for mode in ("none", "full"):
        model = load(folder, "aot_eager", lora=True, dropout=0.3, activation_checkpointing=mode)
        with warnings.catch_warnings(action="error", category=MoeParallelWarning):
            for _ in range(2):
                torch.manual_seed(0)
                (loss := causal_lm_loss(model, flatten(EXAMPLES[:3]))[0]).backward()
        steps.append([finish_step(model, loss, clip_grad_norm_)])
    assert_same_steps(*steps)


@pytest.mark.slow
def test_router_noise_and_dropout_repeat_in_a_compiled_recompute(saved):
    on_ranks(2, noisy_steps, saved("mixtral", router_jitter_noise=0.5))


@pytest.mark.slow
@pytest.mark.gpu
def test_layers_compile_on_cuda(saved):
    on_gpus(gpus_up_to(2), compiled_on_cuda, saved("mixtral", hidden_size=32))


def compiled_on_cuda(folder):
    eager, model = (load_model(folder, torch_compile=flag) for flag in (False, True))
    with warnings.catch_warnings(action="error", category=MoeParallelWarning):
        steps = [ten_steps(each, 0.0, True) for each in (model, eager)]
    assert steps[0][0]["loss"] == pytest.approx(steps[1][0]["loss"], rel=2e-2)
    assert steps[0][0]["norm"] == pytest.approx(steps[1][0]["norm"], rel=1e-1)
    assert count_compilations(model) == 1


def with_eager_attention(folder):
    eager, model = (load(folder, backend, degree=1, attn_implementation="eager") for backend in (None, "eager"))
    with pytest.warns(MoeParallelWarning, match="the layers run eagerly"):
        assert_same_steps(ten_steps(model, 0.0, True), ten_steps(eager, 0.0, True))


def test_attention_that_runs_example_by_example_falls_back(saved):
    on_ranks(1, with_eager_attention, saved("mixtral"))


def let_auto_compile(backend):
    """As it does on a GPU."""
    mock.patch.object(defaults, "gpu_of", return_value=GPUS["H100"]).start()
    mock.patch.object(defaults, "compiling_gains", return_value=True).start()
    mock.patch.object(defaults, "fused", SimpleNamespace(runs_triton=lambda device: True)).start()
    mock.patch.object(compiling, "DEFAULT_BACKEND", backend).start()


def with_an_adapted_router(folder, backend, **options):
    eager = load(folder, None, lora=True)
    let_auto_compile(backend)
    torch.manual_seed(0)
    config = LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    model, steps = load_model(folder, Layout(expert=2), dtype=torch.float32, peft_config=config, **options), []
    with warnings.catch_warnings(action="error", category=MoeParallelWarning):
        for each in (model, eager):
            (loss := causal_lm_loss(each, flatten(EXAMPLES[:3]))[0]).backward()
            steps.append([finish_step(each, loss, clip_grad_norm_)])
    assert any("mlp.gate.lora_B" in name for name in steps[0][0]["grads"])
    assert_same_steps(*steps, 1e-4)
    return count_compilations(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "options"), [("inductor", {"torch_compile": "auto"}), (without_code_generation, {"fsdp_mode": "graph"})]
)
def test_a_routers_adapter_is_in_the_graph(saved, backend, options):
    assert on_ranks(2, with_an_adapted_router, saved("mixtral"), backend, **options) == [1, 1]


def with_a_float32_router(folder, setting):
    let_auto_compile(without_code_generation)
    steps, batch = [], flatten(EXAMPLES[dist.get_rank() : 6 : 2])
    with warnings.catch_warnings(action="error", category=MoeParallelWarning):
        for each in (False, setting):
            model = load_model(folder, compute_dtype=torch.bfloat16, torch_compile=each)
            assert model.model.layers[1].mlp.gate.weight.dtype == torch.float32
            (loss := causal_lm_loss(model, batch)[0]).backward()
            with torch.no_grad():
                assert causal_lm_loss(model, batch)[0].item() == pytest.approx(loss.item(), rel=1e-2)
            reshard(model)
            steps.append([finish_step(model, loss, clip_grad_norm_)])
    assert_same_steps(*steps, 0.1)
    return count_compilations(model)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["auto", True])
def test_a_router_that_trains_in_fp32_is_compiled_with_its_layer(saved, setting):
    folder = saved("deepseek", num_experts_per_tok=4, topk_group=2, first_k_dense_replace=0, v_head_dim=8)
    if "gate.weight" not in load_plain(folder)._keep_in_fp32_modules_strict:
        pytest.skip("this release of transformers keeps no router in fp32")
    assert on_ranks(2, with_a_float32_router, folder, setting) == [1, 1]


def with_a_wrong_adapter(folder):
    """The graph gives A no gradient, which is right while B is zero."""
    let_auto_compile("eager")
    factors = ExpertLoRA.factors

    def wrong(self):
        lora = factors(self)
        return LoRA(lora.a.detach() + 0 * lora.a, lora.b, lora.scale) if torch.compiler.is_compiling() else lora

    mock.patch.object(ExpertLoRA, "factors", wrong).start()
    config = LoraConfig(r=3, target_modules=["experts"])
    model = load_model(folder, dtype=torch.float32, peft_config=config, torch_compile="auto")
    with pytest.warns(MoeParallelWarning, match="compiled gradient of .*lora_A"):
        causal_lm_loss(model, flatten(EXAMPLES[:3]))


@pytest.mark.slow
def test_the_check_sees_an_adapter_whose_b_is_zero(saved):
    on_ranks(1, with_a_wrong_adapter, saved("mixtral"))


def failing_late_on_one_rank(folder, data, out):
    let_auto_compile("eager")
    step, compilers = trainer.Trainer.train_step, []

    def train_step(self, batch):
        compilers.append(bool(compiler_of(self.model).failure))
        if len(compilers) == 2 and dist.get_rank():
            compiler_of(self.model)._fail(RuntimeError("planted"))
        return step(self, batch)

    with mock.patch.object(trainer.Trainer, "train_step", train_step), warnings.catch_warnings(record=True) as caught:
        job(folder, data, out, f"{EXACT} --max_steps 3 --per_device_train_batch_size 2 --save_model False")
    return compilers, [str(warning.message) for warning in caught if "planted" in str(warning.message)]


@pytest.mark.slow
def test_after_a_late_failure_on_one_rank_all_take_their_next_step_eagerly(saved, tmp_path):
    results = on_ranks(2, failing_late_on_one_rank, saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path / "out")
    (first, [for_all]), (second, [own]) = results
    assert first == second == [False, False, True]
    assert "failed on rank 1, so all ranks go on eagerly" in for_all
    assert own.startswith("Rank 1: --torch_compile failed, so the layers run eagerly")
