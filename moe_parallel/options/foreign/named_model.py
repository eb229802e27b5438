"""Reading the model that a config names, for the keys and defaults that depend on it."""

import os
from typing import Any

from moe_parallel.options.foreign.translation import Translation, as_text
from moe_parallel.options.run import DEFAULT_MODEL


def model_config(found: Translation) -> Any:
    from moe_parallel.pretrained.files import read_config

    # The command is about to set the config's token, and a gated model needs it now.
    token = getattr(found.given.get("hub_token"), "value", None) or found.environment.get("HF_TOKEN")
    is_lent = isinstance(token, str) and token.isprintable() and "HF_TOKEN" not in os.environ
    os.environ.update({"HF_TOKEN": str(token)} if is_lent else {})
    try:
        return read_config(model_name(found), False)
    finally:
        if is_lent:
            del os.environ["HF_TOKEN"]


def model_name(found: Translation) -> str:
    names = [found.given[name] for name in ("model_name_or_path", "base_model") if name in found.given]
    return os.path.expanduser(as_text(max(names, key=lambda key: key.layer)) if names else DEFAULT_MODEL)  # noqa: PTH111


def token_of(model: str, name: str) -> str | None:
    from moe_parallel.pretrained.files import read_tokenizer

    return getattr(read_tokenizer(model), name, None)
