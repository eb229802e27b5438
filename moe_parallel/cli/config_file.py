"""The YAML file that --config names."""

import os
from typing import Any

import yaml

from moe_parallel.errors import UsageError

_MOST_BYTES = 2**20


class _Loader(yaml.BaseLoader):
    """Every scalar stays text, as on the command line: YAML itself reads `no` as false and `1e-5` as a string."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str):
                if (name := key.value.replace("-", "_")) in seen:
                    raise UsageError(f"has {key.value[:60]} twice, again in line {key.start_mark.line + 1}. Keep one.")
                seen.add(name)
        return super().construct_mapping(node, deep)


def read_config_file(path: Any) -> dict[str, Any]:
    """Each value is a text, a list of texts, or a mapping of texts."""
    if not isinstance(path, str):
        raise UsageError("--config takes the path of a YAML file, and has no value.")
    try:
        with open(os.path.expanduser(path), "rb") as file:  # noqa: PTH111, PTH123
            if len(data := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                raise UsageError("is too large for a config. Check the path.")
        content = yaml.load(data, _Loader)
    except UsageError as error:
        raise UsageError(f"--config {path} {error}") from error
    except OSError as error:
        raise UsageError(f"--config {path[:200]} cannot be read: {error.strerror}. Check the path.") from error
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        raise UsageError(f"--config {path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content := content or {}, dict):
        raise UsageError(f"--config {path} is not a mapping. Write one `name: value` on each line.")
    for name, value in content.items():
        inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in inner):
            raise UsageError(f"{path}: {name} is nested too deeply. Write one `name: value` on each line.")
    return {name.replace("-", "_"): value for name, value in content.items()}
