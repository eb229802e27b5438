"""Reading the YAML file that --config names."""

import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

import yaml

from moe_parallel.errors import UsageError
from moe_parallel.redaction import redact, remember_secrets_in

_MOST_BYTES = 2**20
_MOST_VALUES = 2**17


class _Loader(yaml.BaseLoader):
    """A YAML loader that keeps every scalar as text, as on the command line.

    YAML's own rules read `no` as false and `1e-5` as a string.
    """

    flatten_mapping = yaml.SafeLoader.flatten_mapping  # which merges the keys that a mapping takes by `<<`

    def construct_document(self, node: yaml.Node) -> Any:
        _check_nodes(node, itertools.count())
        return super().construct_document(node)

    def construct_scalar(self, node: Any) -> str:
        # JSON spells a character such as an emoji as a surrogate pair, whose halves PyYAML leaves apart.
        return str(super().construct_scalar(node)).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)  # type: ignore[misc]
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("^<<$"), ["<"])


def read_yaml(text: str | bytes) -> Any:
    return yaml.load(text, _Loader)


def _check_nodes(node: yaml.Node, visited: Iterator[int]) -> None:
    """Refuse a duplicate key, and a small file whose anchors expand to a huge number of values."""
    if next(visited) > _MOST_VALUES:
        raise UsageError("has too many values for a config. Check the path.")
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_nodes(item, visited)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if isinstance(key.value, str):
                if (name := key.value.replace("-", "_")) in seen:
                    raise UsageError(
                        f"has {redact(key.value)[:60]} twice, again in line {key.start_mark.line + 1}. Keep one."
                    )
                seen.add(name)
            _check_nodes(key, visited)
            _check_nodes(value, visited)


def _describe(error: Exception) -> str:
    """Describe a YAML error without quoting the file.

    PyYAML's own message quotes the lines around the error and names from them, which may hold a secret.
    """
    if not isinstance(error, yaml.MarkedYAMLError):
        return getattr(error, "reason", "it is nested too deeply, or has a character that YAML does not allow")
    parts = ((error.context, error.context_mark), (error.problem, error.problem_mark))
    places = (
        # Single characters and the names of YAML's tokens stay.
        re.sub(r"""(alias|anchor|handle|tag) ['"].*['"]""", r"\1", text)
        + (f" in line {mark.line + 1}, column {mark.column + 1}" if mark else "")
        for text, mark in parts
        if text
    )
    return ", ".join(places)


def read_config_file(path: Any, flag: str = "--config") -> dict[str, Any]:
    """Read a YAML or JSON file into a mapping. Each value is a string, or a list or a mapping of such values."""
    if not isinstance(path, str):
        raise UsageError(f"{flag} takes the path of a YAML file, and has no value.")
    try:
        with open(os.path.expanduser(path), "rb") as file:  # noqa: PTH111, PTH123
            if len(data := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                raise UsageError("is too large for a config. Check the path.")
        remember_secrets_in(data.decode(errors="replace").replace("\0", ""))  # which also reads UTF-16
        content = read_yaml(data)
    except UsageError as error:
        raise UsageError(f"{flag} {path} {error}") from error
    except OSError as error:
        raise UsageError(f"{flag} {redact(path)[:200]} cannot be read: {error.strerror}. Check the path.") from error
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        raise UsageError(f"{flag} {path} is not valid YAML: {_describe(error)}.") from None
    if not isinstance(content := content or {}, dict):
        raise UsageError(f"{flag} {path} is not a mapping. Write one `name: value` on each line.")
    return {name.replace("-", "_"): value for name, value in content.items()}
