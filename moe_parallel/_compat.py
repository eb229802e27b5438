"""Every use of a private torch or transformers API. tests/test_compat.py fails when one of them moves."""

import contextlib
import functools
import logging
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import exc as dynamo_errors
from torch._functorch import config as autograd_config
from torch.distributed import (
    DeviceMesh,
    ProcessGroup,
    _functional_collectives,  # noqa: F401 - it registers the operations
)
from torch.distributed._composable.contract import REGISTRY_KEY, RegistryItem
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_common
from torch.distributed.tensor import Placement, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.attention import varlen
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers import PretrainedConfig, PreTrainedModel
from transformers.utils import output_capturing
from transformers.utils.chat_template_utils import _compile_jinja_template

from moe_parallel.errors import UsageError

__all__ = ["TorchDispatchMode"]

NEWEST_TESTED_TORCH = (2, 16)
FSDP_TAKES_A_MESH_PER_PARAMETER = hasattr(_fsdp_common, "ShardPlacementResult")
# Before, FSDP2 casts a parameter of integers like any other, or cannot make one.
FSDP_SHARDS_INTEGERS = torch.__version__ >= "2.13"
# What `torch.compile` and `checkpoint_wrapper` call the module in them.
COMPILED_CHILD, CHECKPOINTED_CHILD = "_orig_mod", "_checkpoint_wrapped_module"
CAST_AND_VIEW_OPERATIONS = {"aten::_to_copy", "aten::_unsafe_view"}
OUTPUT_COLLECTOR = output_capturing._active_collector


class PassiveDispatchMode(TorchDispatchMode):
    """A dispatch mode under which flex attention, and anything else that a layer compiles itself, runs as usual."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def outside_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """Return a context that disables dispatch modes, to hide a layer's bookkeeping from its recompute tape."""
    return _disable_current_modes()


def group_named(name: str) -> ProcessGroup:
    """Return the process group with this `group_name`. A custom operation can take a name, but not a group."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


@contextlib.contextmanager
def sparing_processors(count: int) -> Iterator[None]:
    """Have the persistent kernels of torch's `grouped_mm` leave `count` multiprocessors free within this context."""
    before = torch._C._get_sm_carveout_experimental()
    with warnings.catch_warnings(action="ignore"):  # torch warns, once, that the setting is experimental
        torch._C._set_sm_carveout_experimental(max(count, before or 0))
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(before)


def functional(group: ProcessGroup, name: str, tensor: Tensor, *settings: Any) -> Tensor:
    """Run the functional collective called `name`, wait for it, and return its result."""
    operations = torch.ops._c10d_functional
    return operations.wait_tensor(getattr(operations, name)(tensor.contiguous(), *settings, group.group_name))


def paired_shard(dim: int) -> Placement:
    """Return a placement that gives each rank its shard of the first half of `dim`, then of the second half."""
    return _StridedShard(dim, split_factor=2)


def group_timeout(group: ProcessGroup) -> timedelta:
    return _backends(group)[0].options._timeout


def set_group_timeout(group: ProcessGroup, timeout: timedelta) -> None:
    for backend in _backends(group):
        backend.set_timeout(timeout)


def _backends(group: ProcessGroup) -> list[Any]:
    """Return the process group's backends, unwrapped.

    TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around each backend, and in torch 2.11 that wrapper has no timeout.
    """
    backends = map(group._get_backend, group._device_types)
    return [getattr(backend, "wrapped_pg", backend) for backend in backends]


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_this_backward(function: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(function)


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in `value`, at any depth of lists, dictionaries and model outputs."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def assume(condition: Any) -> None:
    """Tell the compiler a fact about sizes that depend on data."""
    torch._check(condition)


@contextlib.contextmanager
def compiler_settings() -> Iterator[None]:
    """Let dynamo trace data-dependent sizes and transformers' use of context variables, within this context."""
    names = (
        "capture_scalar_outputs",
        "capture_dynamic_output_shape_ops",
        "skip_fwd_side_effects_in_bwd_under_checkpoint",
    )
    logging.getLogger("torch._higher_order_ops.wrap").addFilter(_is_news)
    # A backward that fails to compile must fail in the forward, where the layer can still run eagerly.
    with (
        torch._dynamo.config.patch(dict.fromkeys(names, True)),
        autograd_config.patch(force_non_lazy_backward_lowering=True),
    ):
        yield


def is_tracing() -> bool:
    """Return whether any stage of `torch.compile` is running.

    In torch 2.11, `torch.compiler.is_compiling()` is false in AOTAutograd, which is where a checkpoint's contexts are
    made.
    """
    return torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None


def is_compile_error(error: BaseException) -> bool:
    """Whether the error was raised during compilation, before the graph ran.

    The traceback is checked as well as the type, because dynamo re-raises some kinds of error unwrapped.
    """
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
    is_dynamos = isinstance(error, dynamo_errors.TorchDynamoException | dynamo_errors.FailOnRecompileLimitHit)
    return is_dynamos or "torch._dynamo.convert_frame" in modules


def inductor_options(graph_pass: Callable[[Any], None] | None = None, eager_random: bool = False) -> dict[str, Any]:
    """Return the options with which Inductor compiles our graphs.

    `graph_pass` is the last pass over each graph before lowering. With `eager_random`, dropout draws the same random
    numbers as in eager mode.
    """
    # These passes could put a graph's collectives in another order than on a rank that runs eagerly.
    options: dict[str, Any] = {"reorder_for_peak_memory": False, "reorder_for_locality": False}
    if eager_random:
        options["fallback_random"] = True
    if graph_pass is None:
        return options
    from torch._inductor.custom_graph_pass import CustomGraphPass

    run = graph_pass

    class Pass(CustomGraphPass):
        def __call__(self, graph: Any) -> None:
            run(graph)

        def uuid(self) -> None:
            """Return None, which disables the graph cache, so that no cached graph skips the pass."""

        def __deepcopy__(self, memo: Any) -> "Pass":
            return self

    return options | {"post_grad_custom_post_pass": Pass()}


def overlap_pass() -> Callable[..., Any] | None:
    """Return Inductor's pass that buckets FSDP's collectives by a plan and moves their waits, if torch has it."""
    try:
        from torch._inductor.fx_passes import overlap_scheduling
        from torch._inductor.fx_passes.overlap_manual_scheduling import manual_overlap_bucketing
    except ImportError:
        return None
    if not hasattr(overlap_scheduling, "gather_node_runtime_estimations"):
        return manual_overlap_bucketing
    # It would time every node, which it can on a GPU alone, and then go by the plan and not by the times.
    untimed = _replaced(overlap_scheduling, "gather_node_runtime_estimations", lambda *_, **__: defaultdict(float))
    return untimed(manual_overlap_bucketing)


@contextlib.contextmanager
def _replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    """Set a library's global to `value` within this context. A name that has moved raises an AttributeError."""
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


def collective_of(node: Any) -> tuple[str, ProcessGroup] | None:
    """Return the name and process group of the collective that a graph node starts, or None if it starts none."""
    if getattr(node.target, "namespace", None) != "_c10d_functional" or is_wait(node):
        return None
    name, arguments, _ = describe_operation(node.target)
    if "group_name" not in arguments:
        return None
    group = {**dict(zip(arguments, node.args, strict=False)), **node.kwargs}["group_name"]
    group = group.meta["val"] if isinstance(group, torch.fx.Node) else group
    return name.partition("::")[2], group if isinstance(group, ProcessGroup) else group_named(group)


def is_wait(node: Any) -> bool:
    return node.target is torch.ops._c10d_functional.wait_tensor.default


def size_hint(size: Any) -> int | None:
    """Return the value of a graph's size for the example inputs, or None if the size is data-dependent."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _is_news(record: logging.LogRecord) -> bool:
    return "Detected that context_fn" not in record.getMessage()


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def describe_operation(operation: Any) -> tuple[str, list[str], bool]:
    """Return an operator's name, its arguments' names, and whether it writes to one of them."""
    schema = operation._schema
    return schema.name, [argument.name for argument in schema.arguments], schema.is_mutable


def cpu_attention(*tensors: Tensor, is_causal: bool, **options: Any) -> tuple[Tensor, Tensor]:
    """Run the CPU kernel of `scaled_dot_product_attention`. Return the output and the logsumexp for the backward."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*tensors, 0.0, is_causal, **options)


def cpu_attention_backward(*tensors: Tensor, is_causal: bool, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, is_causal, **options)


def biased_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Run CUDA's memory-efficient attention on [heads, tokens, size] tensors. Return the output and its logsumexp.

    The rows of `bias` must start at multiples of 16 elements.
    """
    inputs = (tensor[None] for tensor in (query, key, value, bias.expand(len(query), -1, -1)))
    out, logsumexp, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(*inputs, True, scale=scale)
    return out[0], logsumexp[0, :, : query.shape[1]]


def biased_attention_backward(
    grad: Tensor, inputs: Sequence[Tensor], out: Tensor, logsumexp: Tensor, scale: float
) -> list[Tensor]:
    """Return the gradients of the query, key and value. `out` must have its tokens before its heads in memory."""
    *tensors, bias = inputs
    padded = torch.nn.functional.pad(logsumexp, (0, -logsumexp.shape[1] % 32), value=torch.inf).contiguous()
    batched = (tensor[None] for tensor in (grad, *tensors, bias.expand(len(grad), -1, -1), out, padded))
    no_seed = torch.zeros((), dtype=torch.int64, device="cpu")
    grads = torch.ops.aten._scaled_dot_product_efficient_attention_backward(
        *batched, no_seed, no_seed, 0.0, [True, True, True, False], scale=scale
    )
    return [each[0] for each in grads[:3]]


FlashSizes = tuple[Tensor, Tensor, int, int]  # `cu_seqlens` of the queries and of the keys, and their `max_seqlen`


def flash_attention(tensors: Sequence[Tensor], sizes: FlashSizes, window: int | None, scale: float) -> Sequence[Tensor]:
    """Run torch's causal flash kernel on a packed query, key and value, and return the output and its logsumexp.

    `varlen_attn` would repeat the keys for each query head in torch 2.11, and may choose cuDNN in torch 2.16.
    """
    options = {"scale": scale, **_window_keywords(window)}
    return torch.ops.aten._flash_attention_forward(*tensors, *sizes, 0.0, True, False, **options)[:2]


def flash_attention_backward(
    tensors: Sequence[Tensor], sizes: FlashSizes, window: int | None, scale: float
) -> Sequence[Tensor]:
    """Run the backward of torch's flash kernel, and return the gradients of the query, key and value.

    `tensors` are the output's gradient, the query, the key, the value, the output and its logsumexp.
    """
    no_dropout = sizes[0].new_empty(2, dtype=torch.uint64), tensors[-1].new_empty(0)
    options = {"scale": scale, **_window_keywords(window)}
    return torch.ops.aten._flash_attention_backward(*tensors, *sizes, 0.0, True, *no_dropout, **options)


def flash_3_backward(
    module: Any, tensors: Sequence[Tensor], sizes: FlashSizes, window: int | None, scale: float
) -> Sequence[Tensor]:
    """Run FlashAttention-3's backward directly. Through autograd it would not get the output with its sinks."""
    grads = {name: torch.empty_like(tensor) for name, tensor in zip(("dq", "dk", "dv"), tensors[1:4], strict=True)}
    options = flash_size_keywords(sizes) | _window_keywords(window)
    module._flash_attn_backward(*tensors, **grads, softmax_scale=scale, is_causal=True, **options)
    return list(grads.values())


def flash_4_backward(
    module: Any, tensors: Sequence[Tensor], sizes: FlashSizes, window: int | None, scale: float
) -> Sequence[Tensor]:
    grad, *inputs, out, logsumexp = tensors
    options = flash_size_keywords(sizes) | _window_keywords(window)
    return module._flash_attn_bwd(*inputs, out, grad, logsumexp, softmax_scale=scale, causal=True, **options)


def flash_size_keywords(sizes: FlashSizes) -> dict[str, Any]:
    return dict(zip(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), sizes, strict=True))


def _window_keywords(window: int | None) -> dict[str, Any]:
    return {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}


def has_packed_cudnn(device: torch.device) -> bool:
    """Return whether torch itself would run cuDNN's packed kernel. Where it would not, the gradients may be wrong."""
    return varlen._should_use_cudnn(device.index)


def cudnn_attention(
    tensors: Sequence[Tensor], scale: float, cu_seqlens: Tensor | None = None, max_seqlen: int | None = None
) -> Sequence[Tensor]:
    """Run cuDNN's causal kernel on packed tensors, or with no `cu_seqlens` on [batch, heads, tokens, size].

    Return the output and its logsumexp, which is [heads, tokens] or [batch, heads, tokens, 1].
    """
    sizes = cu_seqlens, cu_seqlens, *[max_seqlen or tensors[0].shape[2]] * 2
    return torch.ops.aten._cudnn_attention_forward(*tensors, None, *sizes, True, 0.0, True, False, scale=scale)[:2]


def cudnn_attention_backward(
    tensors: Sequence[Tensor], scale: float, cu_seqlens: Tensor | None = None, max_seqlen: int | None = None
) -> Sequence[Tensor]:
    no_dropout = [tensors[0].new_empty((), dtype=torch.int64)] * 2
    sizes = cu_seqlens, cu_seqlens, *[max_seqlen or tensors[0].shape[2]] * 2
    return torch.ops.aten._cudnn_attention_backward(*tensors, *no_dropout, None, *sizes, 0.0, True, scale=scale)


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Record gradients within a custom operation, which torch runs below autograd."""
    keys, excluded = torch._C.DispatchKey, torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded), torch.enable_grad():
        yield


def hide_from_fsdp(module: nn.Module) -> None:
    """Make `fully_shard` skip the module, by listing the module as replicated in the composable registry."""
    module.__dict__.setdefault(REGISTRY_KEY, {})["replicate"] = RegistryItem()


def fsdp_mesh_info(mesh: DeviceMesh) -> Any:
    if mesh.ndim == 1:
        return _fsdp_common.FSDPMeshInfo(mesh, shard_mesh_dim=0)
    return _fsdp_common.HSDPMeshInfo(mesh, shard_mesh_dim=1, replicate_mesh_dim=0)


def fsdp_placement(dim: int, mesh_info: Any) -> Any:
    """Return the result with which a `shard_placement_fn` shards a parameter over a mesh of its own."""
    return _fsdp_common.ShardPlacementResult(Shard(dim), mesh_info)


def fsdp_managed(model: nn.Module) -> set[Tensor]:
    """Return the current parameters of the FSDP units in `model`, and of a running FSDP root around `model`."""
    states: set[Any] = set()
    for module in model.modules():
        if isinstance(module, FSDPModule):
            state = module._get_fsdp_state()
            states.update([state, *state._state_ctx.all_states])
    managed: set[Tensor] = set()
    for state in states:
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        for group in filter(None, groups):
            managed.update(getattr(p._module_info.module, p._module_info.param_name) for p in group.fsdp_params)
    return managed


def gate_function(experts: Any) -> Any:
    """Return the function that a transformers experts module applies between its two projections."""
    return experts._apply_gate


def post_norm_function(experts: Any) -> Any:
    """Return the unbound method that a transformers experts module applies to each expert's output.

    The method's first argument is a module that has a `post_expert_norm`.
    """
    return type(experts)._apply_post_expert_norm


@contextlib.contextmanager
def chat_template_global(template: str, name: str, value: Any) -> Iterator[None]:
    """Replace one of the functions that transformers offers a template. Keyword arguments can only be plain data."""
    names = _compile_jinja_template(template).globals
    before, names[name] = names[name], value
    try:
        yield
    finally:
        names[name] = before


def use_one_gpu(training_arguments: Any) -> None:
    """Make a Trainer use one GPU, so that it neither multiplies the batch size nor wraps the model in DataParallel.

    Trainer does the same for a model that is spread over GPUs by layer.
    """
    training_arguments._n_gpu = 1


def count_shifted_labels(trainer: Any) -> None:
    """Have a Trainer leave each sequence's first label, which nothing predicts, out of `num_items_in_batch`."""
    trainer._loss_shifts_labels = True


def wrap_scored_generation(trainer: Any, wrapper: Callable[..., Any]) -> None:
    """Have TRL's GRPO or RLOO trainer call `wrapper(trainer, own, rows)` to make a batch from its prompts."""
    own = trainer._generate_and_score_completions
    trainer._generate_and_score_completions = functools.partial(wrapper, trainer, own)


def log_images(trainer: Any, images: list[Any]) -> None:
    """Add each prompt's images to the table of completions that TRL's GRPO or RLOO trainer logs."""
    trainer._logs["images"].extend(images)


def set_checkpoint_function(layer: nn.Module, function: Callable[..., Any]) -> None:
    """Set the function through which transformers runs this layer when activation checkpointing is on."""
    layer.__dict__["_gradient_checkpointing_func"] = function


def checkpoint_function(layer: nn.Module) -> Callable[..., Any] | None:
    return layer.__dict__.get("_gradient_checkpointing_func")


def layer_class_names(model: nn.Module) -> set[str]:
    """Return the names of the classes that a transformers model lists as its indivisible blocks."""
    return {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}


def attention_implementation(config: PretrainedConfig) -> str:
    return config._attn_implementation


def set_attention_implementation(config: PretrainedConfig, name: str) -> None:
    config._attn_implementation = name


def set_experts_implementation(config: PretrainedConfig, name: str) -> None:
    config._experts_implementation = name


def remove_hub_kernels(model: PreTrainedModel) -> None:
    """Stop transformers from applying the hub's kernels, as it does by default from 5.27 on.

    It applies them again in each call of `train` or `eval`, and thereby discards any forward that we have wrapped.
    """
    if not model.use_kernels:
        return
    if hasattr(model, "reset_kernels"):
        patched = [module for module in model.modules() if "forward" in vars(module)]
        of_the_user = {module: module.forward for module in patched if not hasattr(module, "_kernel_repo")}
        model.reset_kernels()  # which would also discard those
        for module, forward in of_the_user.items():
            module.forward = forward
        return
    # In older releases the user has asked for them, and they cannot be removed. Those for training stay.
    was_training = model.training
    model.train()._use_kernels = False
    model.train(was_training)


def supports_sdpa(model: PreTrainedModel) -> bool:
    return model._supports_sdpa


def float32_patterns(model: PreTrainedModel, dtype: torch.dtype) -> list[str]:
    """Return name patterns for the tensors that a transformers model keeps in fp32 when it is loaded in `dtype`."""
    return list(model._get_dtype_plan(dtype)) if hasattr(model, "_get_dtype_plan") else []


def set_weights_for_vllm(generation: Any, weights: Callable[[], Iterator[tuple[str, Tensor]]]) -> None:
    """Have TRL's `VLLMGeneration` read its weights from `weights`. By default it would send this rank's shards."""
    if not hasattr(generation, "_iter_named_params") or getattr(generation, "lora_sync", False):
        raise UsageError(
            "This release of TRL reads the weights for vLLM in a way that moe_parallel does not support. Use TRL 1.21."
        )
    generation._iter_named_params = weights


def merged_weights_for_vllm() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which a new `VLLMGeneration` sends merged weights, even if the server takes adapters.

    For such a server TRL would have rank 0 alone save the adapter, but saving a sharded model needs all ranks.
    """
    from trl.generation import vllm_generation

    return _replaced(vllm_generation, "select_adapter_sync", lambda *_, **__: False)
