"""The tolerances and the settings that the tests on a GPU share."""

from moe_parallel import Layout
from tests.ranks import gpus_up_to

FULL, SELECTIVE, NONE = ({"activation_checkpointing": mode} for mode in ("full", "selective", "none"))
# In bf16, a step of these toy models is within 0.05 of fp32. Half or twice a gradient is off by 0.5 or more.
FP32_TOLERANCE, BF16_TOLERANCE = 1e-4, 0.1


def ranks_for(layout, wanted):
    """On a machine with one card, the default layout is still worth its run."""
    return gpus_up_to(wanted) if layout == Layout() else wanted
