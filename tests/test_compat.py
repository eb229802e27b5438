"""Each private API that we lean on still does what we take it to do."""

import inspect
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import init_device_mesh
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.utils.flop_counter import FlopCounterMode

from moe_parallel import _compat
from moe_parallel.distributed.shards import distribute
from tests import tiny_models
from tests.ranks import on_ranks


def distributed_parts():
    rank = dist.get_rank()
    sent = torch.tensor([2.0 * rank, 2.0 * rank + 1])
    assert _compat.functional(dist.group.WORLD, "all_to_all_single", sent, [1, 1], [1, 1]).tolist() == [rank, rank + 2]
    assert _compat.group_named(dist.group.WORLD.group_name) is dist.group.WORLD
    with _compat.sparing_processors(7):
        assert torch._C._get_sm_carveout_experimental() == 7
    assert torch._C._get_sm_carveout_experimental() is None
    dist.group.WORLD.set_timeout(timedelta(seconds=77))
    assert _compat.group_timeout(dist.group.WORLD) == timedelta(seconds=77)

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    _compat.hide_from_fsdp(model[1])
    mesh = init_device_mesh("cpu", (2,))
    assert hasattr(torch.distributed.fsdp._fully_shard._fsdp_common, "ShardPlacementResult") == (
        torch.__version__ >= "2.12"
    )
    info = _compat.fsdp_mesh_info(mesh)
    place = _compat.fsdp_placement if _compat.FSDP_TAKES_A_MESH_PER_PARAMETER else lambda dim, info: Shard(dim)
    fully_shard(model, mesh=mesh, shard_placement_fn=lambda parameter: place(parameter.ndim - 1, info))
    assert model[0].weight.placements == (Shard(1),)
    assert not isinstance(model[1].weight, DTensor)
    assert _compat.fsdp_managed(model) == set(model[0].parameters())


def test_torch_distributed():
    on_ranks(2, distributed_parts)


def test_torch_operators():
    assert _compat.describe_operation(torch.ops.aten.add_.Tensor) == ("aten::add_", ["self", "other", "alpha"], True)
    with pytest.raises(RuntimeError):
        _compat.assume(False)


def test_autograds_engine():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda grad: seen.append(_compat.is_in_backward()))
    (out := 2 * x).register_hook(lambda grad: _compat.after_this_backward(lambda: seen.append("end")))
    out.backward()
    assert (seen, _compat.is_in_backward()) == ([True, "end"], False)
    assert _compat.tensors_in({"a": (None, [x])}) == [x]


def test_a_layers_own_checkpoint_function():
    model, calls = tiny_models.build("dense").train(), []
    model.gradient_checkpointing_enable()
    assert callable(_compat.checkpoint_function(model.model.layers[1]))
    _compat.set_checkpoint_function(model.model.layers[1], lambda run, *args: calls.append(run) or run(*args))
    model(input_ids=torch.tensor([[1, 2]]), use_cache=False)
    assert len(calls) == 1


def test_the_cpus_attention_kernel():
    tensors = [torch.randn(1, heads, 5, 4, requires_grad=True) for heads in (4, 2, 2)]
    expected = nn.functional.scaled_dot_product_attention(*tensors, is_causal=True, scale=0.3, enable_gqa=True)
    out, logsumexp = _compat.cpu_attention(*tensors, is_causal=True, scale=0.3)
    grads = _compat.cpu_attention_backward(out, *tensors, out, logsumexp, is_causal=True, scale=0.3)
    torch.testing.assert_close([out, *grads], [expected, *torch.autograd.grad(expected, tensors, out)])


def test_autograd_within_a_custom_operation_under_a_dispatch_mode():
    @torch.library.custom_op("moe_parallel_test::slope", mutates_args=())
    def slope(x: torch.Tensor) -> torch.Tensor:
        with _compat.with_autograd():
            leaf = x.detach().requires_grad_()
            return torch.autograd.grad(leaf[1:].square().sum(), leaf)[0]

    with FlopCounterMode(display=False):
        assert slope(torch.ones(2)).tolist() == [0, 2]


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("_flash_attention_forward", "query key value cum_seq_q cum_seq_k max_q max_k dropout_p is_causal"),
        ("_flash_attention_backward", "grad_out query key value out logsumexp cum_seq_q cum_seq_k max_q max_k"),
        ("_scaled_dot_product_efficient_attention", "query key value attn_bias compute_log_sumexp"),
        (
            "_scaled_dot_product_efficient_attention_backward",
            "grad_out_ query key value attn_bias out logsumexp philox_seed philox_offset dropout_p grad_input_mask",
        ),
        ("_cudnn_attention_forward", "query key value attn_bias cum_seq_q cum_seq_k max_q max_k compute_log_sumexp"),
        ("_cudnn_attention_backward", "grad_out query key value out logsumexp philox_seed philox_offset attn_bias"),
    ],
)
def test_the_attention_kernels_take_their_arguments_in_this_order(name, first):
    names = _compat.describe_operation(getattr(torch.ops.aten, name).default)[1]
    assert names[: len(first.split())] == first.split()


def test_a_models_choice_of_attention_and_of_experts():
    assert [_compat.supports_sdpa(tiny_models.build(name)) for name in ("mixtral", "gpt_oss")] == [True, False]
    _compat.set_experts_implementation((model := tiny_models.build("mixtral")).config, "unknown")
    with pytest.raises(KeyError, match="unknown"):
        model(torch.ones(1, 2).long())


def test_the_compilers_settings():
    assert _compat.inductor_options(print, eager_random=True).keys() <= set(torch._inductor.list_options())
    with _compat.compiler_settings():
        assert torch._dynamo.config.capture_scalar_outputs


def test_an_error_in_compiling_is_told_from_one_in_running():
    def fail(*args, **kwargs):
        raise AssertionError

    found = []
    for backend, guards in ((lambda graph, inputs: fail, None), (fail, None), ("eager", fail)):
        torch.compiler.reset()
        with pytest.raises((AssertionError, RuntimeError)) as raised:
            torch.compile(lambda x: x + 1, backend=backend, options=guards and {"guard_filter_fn": guards})(
                torch.ones(1)
            )
        found.append(_compat.is_compile_error(raised.value))
    assert found == [False, True, True]


def test_transformers():
    assert _compat.OUTPUT_COLLECTOR.get() is None
    _compat.set_attention_implementation((model := tiny_models.build("dense")).config, "eager")
    assert model.get_correct_attn_implementation(_compat.attention_implementation(model.config)) == "eager"
    model = tiny_models.build("deepseek")
    assert _compat.layer_class_names(model) == {"DeepseekV3DecoderLayer"}
    assert "e_score_correction_bias" in _compat.float32_patterns(model, torch.bfloat16)
    assert _compat.gate_function(model.model.layers[1].mlp.experts)(torch.tensor([100.0, 2.0])) == 200


def test_the_halves_of_a_paired_shard():
    on_ranks(2, paired)


def paired():
    whole, mesh = torch.arange(8.0)[None], init_device_mesh("cpu", (2,))
    part = distribute(whole, mesh, (_compat.paired_shard(1),))
    assert part.to_local().tolist() == [[[0, 1, 4, 5]], [[2, 3, 6, 7]]][dist.get_rank()]
    assert torch.__version__ < "2.12" or torch.equal(part.full_tensor(), whole)


def test_the_parts_of_our_graph_pass():
    assert _compat.overlap_pass() is not None


def test_names(tmp_path):
    module = nn.Linear(1, 1)
    assert dict(torch.compile(module).named_children()) == {_compat.COMPILED_CHILD: module}
    assert dict(checkpoint_wrapper(module).named_children()) == {_compat.CHECKPOINTED_CHILD: module}
    for name in _compat.CAST_AND_VIEW_OPERATIONS:
        assert hasattr(getattr(torch.ops, name.partition("::")[0]), name.partition("::")[2])


def test_a_chat_templates_function_can_be_replaced_for_a_while():
    tokenizer, template = tiny_models.tokenizer(), "{{ strftime_now('%Y') }}"

    def render():
        return tokenizer.apply_chat_template([{"role": "user", "content": ""}], chat_template=template, tokenize=False)

    with _compat.chat_template_global(template, "strftime_now", lambda form: f"[{form}]"):
        assert render() == "[%Y]"
    assert render().isdigit()


def test_the_methods_of_trl_that_we_override():
    """One that is renamed would leave ours unused, and no routing replayed."""
    pytest.importorskip("trl")
    from trl import GRPOTrainer
    from trl.generation.vllm_generation import VLLMGeneration

    from moe_parallel.integrations import MoEGRPOTrainer

    generating = ("_generate", "_generate_single_turn", "_generate_and_score_completions")
    for name in (*generating, "_compute_loss", "_get_per_token_logps_and_entropies"):
        assert name in vars(MoEGRPOTrainer).keys() & vars(GRPOTrainer).keys()
    assert "_iter_named_params" in inspect.getsource(VLLMGeneration.sync_weights)


def test_a_dispatch_mode_can_be_left_for_a_while():
    seen = []

    class Noting(_compat.PassiveDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.append(operation)
            return operation(*args, **kwargs or {})

    x = torch.ones(1)
    with Noting():
        x.neg()
        with _compat.outside_dispatch_modes():
            x.abs()
    assert seen == [torch.ops.aten.neg.default]
    assert {"supports_higher_order_operators", "ignore_compile_internals"} <= vars(_compat.TorchDispatchMode).keys()
