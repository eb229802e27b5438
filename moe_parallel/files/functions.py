"""Loading a function that the user names, such as a reward or a metric."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moe_parallel.errors import UsageError, first_line


def load_function(name: str, flag: str) -> Callable[..., Any]:
    """Return the function that `file.py:function` or `package.module.function` names. `flag` is for a message."""
    where, _, function = name.rpartition(":" if ":" in name else ".")
    try:
        if where.endswith(".py"):
            path = Path(where).expanduser().resolve(strict=True)
            sys.path.append(str(path.parent))  # it may import its neighbours
            spec: Any = importlib.util.spec_from_file_location(f"user_{path.stem}", path)
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        else:
            sys.path.append(str(Path.cwd()))
            module = importlib.import_module(where)
    except Exception as error:
        raise UsageError(
            f"{flag} {name} cannot be loaded ({type(error).__name__}: {first_line(error)}). Write it as "
            "file.py:function, and check that the file runs."
        ) from error
    if not callable(found := getattr(module, function, None)):
        raise UsageError(f"{flag} {name} names no function, since {where} has no {function}. Check its name.")
    return found
