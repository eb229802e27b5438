"""Caching how long alternative kernels took on a GPU, so that only the first run times them."""

import contextlib
import importlib.metadata
import json
from collections.abc import Callable

import torch
import xxhash

from moe_parallel.errors import first_line, logger, warn
from moe_parallel.files.names import cache_folder


def installed_version(package: str) -> str | None:
    """Return the package's version, or None if it is not installed.

    This reads the package's metadata, because a folder of that name in the working directory would import too.
    """
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def remembered_seconds(
    what: str, device: torch.device, key: list[object], measure: Callable[[], dict[str, float]]
) -> dict[str, float]:
    """Return each alternative's seconds, as stored for this GPU and `key`, or else from `measure`.

    The result is empty if the alternatives cannot be timed. A failure is not raised, because the other ranks wait for
    this rank's answer.
    """
    whole_key = repr([torch.cuda.get_device_name(device), torch.__version__, installed_version("triton"), *key])
    path = cache_folder() / f"{what.replace(' ', '-')}-{xxhash.xxh3_64_hexdigest(whole_key.encode())}.json"
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        return {name: float(seconds) for name, seconds in json.loads(path.read_text()).items()}
    try:
        measured = measure()
    except Exception as error:  # such as running out of memory
        warn(f"The {what} could not be timed, so a default is used: {first_line(error)}")
        return {}
    if measured:
        times = ", ".join(f"{name} {1000 * seconds:.2f} ms" for name, seconds in measured.items())
        logger.info(f"The {what} were timed on this GPU: {times}. Delete {path} to time them again.")
        with contextlib.suppress(OSError):  # with no cache, the next run times them again
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(measured))
    return measured
