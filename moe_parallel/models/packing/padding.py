"""The length up to which left padding does not change what a model generates."""

import math

from moe_parallel.models.packing.adaptive_rope import longest_unscaled_in
from moe_parallel.models.patching import argument_names
from moe_parallel.models.sparse.sizes import find_selectors, is_compressor
from moe_parallel.models.wrappers import Model


def longest_padded(model: Model) -> float:
    """Return the longest sequence, with its padding and its answer, whose padding changes nothing.

    Past it, LongRoPE and dynamic RoPE scale by the batch's longest sequence, and Llama 4's attention temperature counts
    the padding as positions. A compressor that takes no mask, as DeepSeek-V4's in transformers 5.17, pools the padding
    into its keys at any length.
    """
    if any(is_compressor(each) and "attention_mask" not in argument_names(each) for each in find_selectors(model)):
        return 0
    scales = [each.floor_scale - 1 for each in model.modules() if getattr(each, "attn_temperature_tuning", False)]
    return min([longest_unscaled_in(model) or math.inf, *scales])
