"""Reading the model that a config names, for the keys and defaults that depend on it."""

import os
from typing import TYPE_CHECKING, Any

from moe_parallel.options.foreign.translation import Translation, as_text, parts_of
from moe_parallel.options.model import DEFAULT_MODEL

if TYPE_CHECKING:
    from moe_parallel.pretrained.repo import Repo


def model_config(found: Translation) -> Any:
    from moe_parallel.pretrained.files import read_config

    # The command is about to set the config's token, and a gated model needs it now.
    token = getattr(found.given.get("hub_token"), "value", None) or found.environment.get("HF_TOKEN")
    is_lent = isinstance(token, str) and token.isprintable() and "HF_TOKEN" not in os.environ
    os.environ.update({"HF_TOKEN": str(token)} if is_lent else {})
    try:
        return read_config(model_repo(found).pinned())
    finally:
        if is_lent:
            del os.environ["HF_TOKEN"]


def model_name(found: Translation) -> str:
    names = [found.given[name] for name in ("model_name_or_path", "base_model") if name in found.given]
    return os.path.expanduser(as_text(max(names, key=lambda key: key.layer)) if names else DEFAULT_MODEL)  # noqa: PTH111


def token_of(model: "Repo", name: str) -> str | None:
    from moe_parallel.pretrained.files import read_tokenizer

    return getattr(read_tokenizer(model), name, None)


def model_repo(found: Translation) -> "Repo":
    keys = [found.given[name] for name in ("model_revision", "revision_of_model") if name in found.given]
    if (settings := found.given.get("model_init_kwargs")) and isinstance(settings.value, dict):
        keys += [key for key in parts_of(settings) if key.name == "model_init_kwargs.revision"]
    return repo_named(model_name(found), as_text(max(keys, key=lambda key: key.layer)) if keys else None)


def repo_named(name: str, revision: str | None = None) -> "Repo":
    from moe_parallel.pretrained.repo import Repo

    return Repo(os.path.expanduser(name), revision)  # noqa: PTH111
