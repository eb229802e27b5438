"""The bytes of one layer's activations on a rank: what it keeps for its backward, and the temporaries of that."""

from moe_kernels.blocks import CPU_BLOCK_ELEMENTS, GPU_BLOCK_ELEMENTS
from moe_parallel.config import RESENDS_TOKENS
from moe_parallel.models.attention.blockwise import MOST_SCORES
from moe_parallel.models.attention.varlen.op import count_head_groups
from moe_parallel.planner import eager_attention
from moe_parallel.planner.profile import LayerSizes, ModelProfile, Workload, ranks_per_token

FP32, INT32, INT64 = 4, 4, 8
# In an attention kernel's backward, times the queries' bytes. On an H100, FlashAttention-2 and cuDNN each took 5, to
# which cuDNN's padded copies add.
_ATTENTION_TEMPORARIES = 8
_SPARSE_TEMPORARIES = 4  # as counted for GLM-5 and DeepSeek-V4
_AROUND_HEAD_GROUPS = (
    2  # the whole gradients of the output and the queries, where the kernel takes a few heads at a time
)


def kept_bytes(model: ModelProfile, sizes: LayerSizes, run: Workload, ac_mode: str) -> float:
    """Return the bytes that a layer keeps for its backward under this mode of activation checkpointing."""
    layout, itemsize = run.layout, run.compute_dtype.itemsize
    layer_input = tokens_between_blocks(run) * sizes.streams * sizes.hidden * itemsize
    if ac_mode == "full":
        return layer_input + _routing_bytes(sizes, run)
    attended = 0 if sizes.eager else tokens_in_blocks(run) * sizes.attended / layout.tensor * itemsize
    attended += tokens_in_blocks(run) * sizes.recurrent.values * itemsize
    choice = sizes.sparse.choice_bytes(run.tokens, run.longest) if sizes.sparse else 0
    attended += choice
    if ac_mode == "attention":  # eager attention is repeated
        return layer_input + attended + _routing_bytes(sizes, run)
    moe = _routing_bytes(sizes, run) + _expert_bytes(sizes, run, keeps_tokens=ac_mode != "projections") / run.tiles
    if ac_mode == "projections":
        whole = sizes.linears.stream_outputs
        outputs = tokens_in_blocks(run) * (
            (sizes.linears.kept_outputs - whole) / layout.tensor + whole + sizes.adapters
        )
        return layer_input + attended + moe + (outputs + tokens_between_blocks(run) * sizes.experts) * itemsize
    if ac_mode == "selective":
        return layer_input + attended + moe
    router_scores = tokens_between_blocks(run) * sizes.experts * FP32
    attention_scores = eager_attention_bytes(model, sizes, run).kept
    recurrent = tokens_in_blocks(run) * sizes.recurrent.kept_bytes(itemsize, trains=not model.frozen_base)
    return (
        _norm_bytes(model, sizes, run)
        + _dense_bytes(sizes, run)
        + recurrent
        + router_scores
        + moe
        + attention_scores
        + choice
    )


def backward_temporaries(sizes: LayerSizes, run: Workload, ac_mode: str) -> float:
    """Return the bytes of the residual stream's gradients, plus the largest temporaries of any one block."""
    layout, itemsize = run.layout, run.compute_dtype.itemsize
    stream_tokens = tokens_between_blocks(run)
    if layout.sequence_parallel:  # a block's output and input have whole gradients between its gather and its scatter
        stream_tokens += tokens_in_blocks(run)
    mlp = 2 * tokens_in_blocks(run) * max(sizes.mlps, default=0) / layout.tensor * itemsize / run.tiles
    scan = sizes.recurrent.temporary_bytes(run.tokens, layout.context, itemsize, run.device_type, run.runs_fast_scans)
    scores = min(sizes.heads * (run.max_seqlen or run.tokens) ** 2, MOST_SCORES) if sizes.is_capped else 0
    experts = _expert_temporaries(sizes, run, ac_mode) / run.tiles
    most = max(experts, mlp, scan, 4 * FP32 * scores, _attention_temporaries(sizes, run))
    return 2 * stream_tokens * sizes.streams * sizes.hidden * itemsize + most


def _attention_temporaries(sizes: LayerSizes, run: Workload) -> float:
    if run.device_type != "cuda" or sizes.eager or not sizes.queries:
        return 0
    queries = tokens_in_blocks(run) * sizes.queries / run.layout.tensor
    if sizes.sparse:  # the gradients of the keys and values are summed over the tiles in fp32
        keys = tokens_in_blocks(run) * (sizes.keys + sizes.values) / run.layout.tensor
        return max(
            _SPARSE_TEMPORARIES * queries * run.compute_dtype.itemsize + keys * FP32,
            sizes.sparse.indexer_temporaries(run.longest),
        )
    groups = count_head_groups(queries, max(sizes.key_heads // (run.layout.tensor * run.layout.context), 1))
    copies = _ATTENTION_TEMPORARIES if groups == 1 else _AROUND_HEAD_GROUPS + _ATTENTION_TEMPORARIES / groups
    return copies * queries * run.compute_dtype.itemsize


def eager_attention_bytes(model: ModelProfile, sizes: LayerSizes, run: Workload) -> eager_attention.Bytes:
    if sizes.eager is None or not run.tokens:
        return eager_attention.Bytes()
    is_packed = model.packs and run.max_seqlen is not None
    max_seqlen = run.longest
    whole = sizes.eager.bytes_for(run.tokens, max_seqlen, is_packed, run.compute_dtype.itemsize)
    ranks = model.attention_ranks(run.layout)
    return whole._replace(kept=whole.kept / ranks, temporaries=whole.temporaries / ranks)


def tokens_between_blocks(run: Workload) -> float:
    """Return how many tokens a rank holds between blocks, where sequence parallelism shards them."""
    return tokens_in_blocks(run) / (run.layout.tensor if run.layout.sequence_parallel else 1)


def tokens_in_blocks(run: Workload) -> float:
    return run.tokens / run.layout.context


def routed_tokens(run: Workload) -> float:
    """Return how many tokens a rank dispatches. Each rank of a tensor group dispatches a slice of them."""
    return tokens_in_blocks(run) / run.layout.tensor


def _routing_bytes(sizes: LayerSizes, run: Workload) -> float:
    """Return the bytes of the top-k indices and weights, and of the dispatch plan's row and index per choice."""
    top_k = tokens_between_blocks(run) * sizes.top_k * (INT64 + FP32)
    return top_k + (0 if run.layout.expert == 1 else routed_tokens(run) * sizes.top_k * 2 * INT32)


def _expert_bytes(sizes: LayerSizes, run: Workload, keeps_tokens: bool) -> float:
    """Return the bytes of the experts' inputs and pre-activations, LoRA's low-rank products and the sorted routing."""
    layout, degree = run.layout, run.layout.expert or 1
    input_copies = 0.0 if layout.expert == 1 else ranks_per_token(sizes, layout)
    lora_ranks = sizes.expert_adapters * (degree if layout.split_experts else 1)
    elements = keeps_tokens * input_copies * sizes.hidden + sizes.top_k * (sizes.pre_activation + lora_ranks)
    routing = sizes.top_k * (INT32 + FP32 + max(input_copies, 1) * (3 * INT32 + FP32))
    return routed_tokens(run) * (elements * run.compute_dtype.itemsize + routing)


def _norm_bytes(model: ModelProfile, sizes: LayerSizes, run: Workload) -> float:
    """Return the bytes that a layer keeps for its norms.

    An unfused norm keeps its input in fp32 and, if its weight trains, the normalized input. The next block keeps the
    norm's output. A fused norm keeps its input in its own dtype, and the normalized input only if it adds one to a
    weight that trains.
    """
    itemsize = run.compute_dtype.itemsize
    per_element = FP32 + (0 if model.frozen_base else itemsize)
    if run.device_type == "cuda" and model.fuses_norms:
        per_element = itemsize * (2 if model.norms_add_one and not model.frozen_base else 1)
    between_blocks = tokens_between_blocks(run) * sum(sizes.norms) * (per_element + itemsize)
    return between_blocks + tokens_in_blocks(run) * sizes.attention_norms / run.layout.tensor * per_element


def _dense_bytes(sizes: LayerSizes, run: Workload) -> float:
    """Return the bytes that the attention and the dense MLPs keep for the backward."""
    tokens = tokens_in_blocks(run)
    attention = sizes.queries + sizes.keys + sizes.values + sizes.attended + 2 * sizes.gates
    if run.layout.context > 1:  # the output both before and after its all-to-all
        attention += sizes.attended
    mlps = 4 * sum(sizes.mlps) / run.tiles  # the gate, its activation, the up projection and their product
    gathered_inputs = (tokens - tokens_between_blocks(run)) * sizes.hidden * (1 + len(sizes.mlps))
    elements = tokens * ((attention + mlps) / run.layout.tensor + sizes.adapters) + gathered_inputs
    if sizes.sparse:  # a compressor pools its inputs in fp32
        elements += tokens * sizes.sparse.pooled_inputs * FP32 / run.compute_dtype.itemsize
    if sizes.streams > 1:  # each block reads all streams, which it mixes by weights that it computes in fp32
        elements += (
            2 * tokens_between_blocks(run) * sizes.streams * sizes.hidden * (1 + FP32 / run.compute_dtype.itemsize)
        )
    return elements * run.compute_dtype.itemsize


def _expert_temporaries(sizes: LayerSizes, run: Workload, ac_mode: str) -> float:
    layout, itemsize = run.layout, run.compute_dtype.itemsize
    pairs = routed_tokens(run) * sizes.top_k  # of a token and an expert
    received_elements = routed_tokens(run) * ranks_per_token(sizes, layout) * sizes.hidden
    block_elements = pairs * max(sizes.hidden, sizes.pre_activation)
    if run.device_type == "cpu":  # which takes one expert at a time
        block_elements = min(block_elements, CPU_BLOCK_ELEMENTS) / max(sizes.experts / (layout.expert or 1), 1)
        in_kernels = received_elements * (FP32 + itemsize) + 4 * block_elements * itemsize
    else:  # where only several blocks need an fp32 sum
        sums = received_elements * (itemsize + (FP32 if block_elements > GPU_BLOCK_ELEMENTS else 0))
        in_kernels = sums + 3 * min(block_elements, GPU_BLOCK_ELEMENTS) * itemsize
    if layout.expert == 1:
        return in_kernels
    buffer = received_elements * itemsize  # of one all-to-all
    buffers_held = 2 if ac_mode in RESENDS_TOKENS else 1
    # With several chunks, the activations wait for the down projection's gradient. A GPU's number is chosen later.
    may_have_chunks = run.dispatch_chunks > 1 or run.device_type == "cuda"
    activations = sizes.expert_weights / sizes.hidden - sizes.pre_activation if may_have_chunks else 0
    terms = pairs * (sizes.pre_activation + activations) * itemsize
    relayed = buffer / run.dispatch_chunks if run.spans_nodes else 0
    return buffers_held * buffer + terms + relayed + max(in_kernels, 2 * buffer)
