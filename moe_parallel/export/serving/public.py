"""Keeping local paths out of a published export, which may mention a folder's name but not its path."""

import json
import re
from pathlib import Path

_MOST_CONFIG_BYTES = 2**24


def is_hub_name(name: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) is not None and not Path(name).exists()


def public_name(name: str) -> str:
    """Return a model's name on the hub, even if `name` is a path into the hub's cache, or else its folder's name."""
    if cached := re.search(r"/models--([^/]+?)--([^/]+)/snapshots/\w+$", name):
        return f"{cached[1]}/{cached[2]}"
    return name if is_hub_name(name) else Path(name).name


def without_local_paths(file: Path) -> str | None:
    """Return the text of a config with each local path replaced by its `public_name`, or None if it has no path."""
    if not file.name.endswith("config.json") or file.stat().st_size > _MOST_CONFIG_BYTES:
        return None
    changed = []

    def replace(settings: dict[str, object]) -> dict[str, object]:
        for key, value in settings.items():
            if key.endswith(("_path", "_file")) and isinstance(value, str) and public_name(value) != value:
                settings[key] = public_name(value)
                changed.append(key)
        return settings

    settings = json.loads(file.read_bytes(), object_hook=replace)
    return json.dumps(settings, indent=2) + "\n" if changed else None
