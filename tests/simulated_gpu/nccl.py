"""NCCL's place is taken by a gloo backend that is registered for CUDA alone, so a CPU tensor finds no backend.

A collective is over when its call returns. Each is logged for the check in order.py, and pays for the memory that NCCL
takes, outside torch's cache, when it first uses a communicator or a connection to another rank.
"""

import contextvars
import functools
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves

from tests.simulated_gpu.native import require, stand_in, state
from tests.simulated_gpu.order import Entry, append_entry

# Less than NCCL takes, so that tests can use a small card.
CONNECTION_BYTES = 2**20
DEFAULT_TIMEOUT = timedelta(minutes=10)
_OPERATIONS = """allreduce_ allreduce_coalesced_ reduce_ broadcast_ allgather_ _allgather_base_ allgather_coalesced_
allgather_into_tensor_coalesced_ reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_ alltoall_
alltoall_base_ gather_ scatter_ send recv_ barrier"""
_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}

_log_folder = None
_connections = set()
_in_a_batch = contextvars.ContextVar("in_a_batch", default=False)


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    class Options:
        pass

    def __init__(self, store, rank, size, options, device=None):
        super().__init__(store, rank, size, options._timeout)


def install():
    c10d._NCCL_AVAILABLE, c10d.ProcessGroupNCCL, c10d.default_pg_nccl_timeout = True, ProcessGroupNCCL, DEFAULT_TIMEOUT
    if hasattr(c10d, "ProcessGroupNCCL2"):  # which "nccl" means in torch 2.16
        c10d.ProcessGroupNCCL2, c10d._nccl2_device = ProcessGroupNCCL, lambda options: None
    c10d._new_process_group_helper = functools.partial(_without_device_id, c10d._new_process_group_helper)
    torch.cuda.nccl.version = lambda: (2, 29, 0)
    dist.batch_isend_irecv = functools.partial(_as_a_batch, dist.batch_isend_irecv)
    for name in _OPERATIONS.split():
        operator = getattr(torch.ops.c10d, name).default
        stand_in(operator, functools.partial(_collective, operator))


def use(card):
    global _log_folder
    _log_folder = card.log_folder


def _without_device_id(create, *args, device_id=None, **kwargs):
    """With it, torch would make subgroups by splitting a communicator."""
    if device_id is not None:
        warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
    return create(*args, **kwargs)


def _as_a_batch(start, operations):
    token = _in_a_batch.set(True)
    try:
        return start(operations)
    finally:
        _in_a_batch.reset(token)


def _collective(operator, *args):
    name = operator._schema.name.removeprefix("c10d::").strip("_")
    arguments = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    if dist.get_backend(group) == "nccl":
        require(all(tensor.dtype in _DTYPES for tensor in tensors), f"NCCL cannot take {tensors[0].dtype}")
        require(all(map(_is_dense, tensors)), "Tensors must be contiguous for NCCL")
        _connect(name, group, arguments)
        if _log_folder:
            append_entry(_log_folder, dist.get_rank(), _describe(name, group, arguments, tensors))
        state.host_syncs += name == "barrier"

    if name == "allgather_base":  # NCCL goes by the number of elements, and gloo by the shapes
        arguments |= {key: arguments[key].view(-1) for key in ("output_tensor", "input_tensor")}
    on_host = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    on_host._register_backend(torch.device("cpu"), on_host.BackendType.GLOO, group._get_backend(torch.device("cuda")))
    results = operator(*(arguments | {"process_group": on_host.boxed()}).values())
    *outputs, work = results if isinstance(results, tuple) else [results]
    dist.Work.unbox(work).wait()
    # gloo's second wait for a send would never return.
    (finished := torch.futures.Future()).set_result(tensors)
    work = _create_work_from_future(finished).boxed()
    return (*outputs, work) if outputs else work


def _is_dense(tensor):
    return tensor.is_contiguous() or not tensor.numel()


def _connect(name, group, arguments):
    rank, others = group.rank(), set(range(group.size())) - {group.rank()}
    to_root = others if rank == arguments.get("root_rank") else {arguments.get("root_rank")}
    needed = {"rings and trees"}
    if name in ("send", "recv"):
        peer = arguments["dst" if name == "send" else "src"]
        # Outside a batch, a pair of ranks gets a communicator of its own.
        needed = {(name, peer)} if _in_a_batch.get() else {("communicator", peer)}
    elif name.startswith("alltoall"):
        needed = {(direction, peer) for direction in ("send", "recv") for peer in others}
    elif name in ("gather", "scatter"):
        sends = (rank == arguments["root_rank"]) == (name == "scatter")
        needed = {("send" if sends else "recv", peer) for peer in to_root}
    new = {(group.group_name, connection) for connection in needed} - _connections
    if len(new) * CONNECTION_BYTES > torch.cuda.mem_get_info()[0]:
        raise dist.DistBackendError(f"NCCL error in {name}: unhandled cuda error. Cuda failure 'out of memory'")
    state.outside_cache += len(new) * CONNECTION_BYTES
    _connections.update(new)


def _describe(name, group, arguments, tensors):
    ranks = dist.get_process_group_ranks(group)
    details = [tensors[0].dtype]
    if name in ("send", "recv"):
        source, destination = ranks[arguments.get("src", group.rank())], ranks[arguments.get("dst", group.rank())]
        name, ranks = f"send from {source} to {destination}", sorted([source, destination])
    if not name.startswith("alltoall"):  # whose sizes differ by rank, and which gloo checks
        details.append(f"{tensors[0].numel()} elements")
    if "root_rank" in arguments:
        details.append(f"root {arguments['root_rank']}")
    if "reduce_op" in arguments:
        details.append(dist.ReduceOp.RedOpType(arguments["reduce_op"].op()).name)
    return Entry(ranks, f"{group.group_name} ({group.group_desc})", name, ", ".join(map(str, details)))
