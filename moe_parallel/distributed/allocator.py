"""Settings of torch's allocators, which it reads from the environment when it starts."""

import sys
from collections.abc import Mapping

# The first is the older name, which wins where both are set.
_CUDA_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def with_allocator_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of `environment` with our allocator settings added. The user's own settings are kept."""
    settings = dict(environment)
    if sys.platform != "linux":
        return settings
    # Huge pages for large CPU tensors. Faulting fresh ones in 4 KiB at a time takes longer than filling them.
    settings.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # The routing gives every layer's buffers other sizes, which would fragment segments of a fixed size.
    name = next((name for name in _CUDA_VARIABLES if name in settings), _CUDA_VARIABLES[1])
    given = settings.get(name, "")
    if "expandable_segments" not in given and "cudaMallocAsync" not in given:
        settings[name] = f"{given},expandable_segments:True".lstrip(",")
    return settings
