"""Writing the files beside an export's weights: the source's, with the user's changes to the tokenizer."""

import contextlib
import filecmp
import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from moe_parallel.errors import UsageError
from moe_parallel.files.model_folder import TEMPLATE_FILE, TEMPLATE_FOLDER, write_json
from moe_parallel.pretrained.files import TOKENIZER_PATTERNS, has_own_tokenizer_code, read_tokenizer
from moe_parallel.pretrained.processor import IMAGE_PROCESSOR_FILES
from moe_parallel.pretrained.repo import Repo, matches_any
from moe_parallel.pretrained.side_files import TOKENIZER_SETTINGS, fetch_side_files

# What transformers notes of how a tokenizer was loaded or last called.
_NOT_SETTINGS = {"is_local", "local_files_only", "max_length", "stride", "truncation_strategy", "pad_to_multiple_of"}
_NOT_SETTINGS |= {"pad_token_type_id", "backend", "trust_remote_code"}


@dataclass(frozen=True)
class SideFiles:
    tokenizer: PreTrainedTokenizerBase | None
    has_new_tokenizer: bool = False  # with another template, or other tokens, than the source's
    has_new_eos_token: bool = False


def keep_tokenizer_class(tokenizer: PreTrainedTokenizerBase, trust_remote_code: bool, folder: Path) -> None:
    """Save the tokenizer into an adapter's folder if transformers would otherwise load it as a different class.

    transformers may choose a tokenizer's class from config.json, which an adapter's folder lacks.
    """
    if type(read_tokenizer(Repo(str(folder)), trust_remote_code)).__name__ != type(tokenizer).__name__:
        tokenizer.save_pretrained(folder)


def write_side_files(source: Repo | None, given: Any, trust_remote_code: bool, folder: Path) -> SideFiles:
    """Copy the source's side files to `folder`. `given` is a tokenizer or a processor that replaces the source's."""
    for name, path in (fetch_side_files(source) if source else {}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)
    if given is None:
        may_read = source and (trust_remote_code or not has_own_tokenizer_code(source))
        return SideFiles(read_tokenizer(source, trust_remote_code) if source and may_read else None)
    original = _read_like(given, source, trust_remote_code) if source else None
    tokenizer = getattr(given, "tokenizer", given)
    earlier: Any = getattr(original, "tokenizer", original)
    with tempfile.TemporaryDirectory() as scratch:
        before, after = Path(scratch, "before"), Path(scratch, "after")
        given.save_pretrained(after)
        if original is not None:
            original.save_pretrained(before)
        if original is not None and _differ_only_in_settings(before, after):
            _write_settings(before, after, folder)
            is_new = tokenizer.chat_template != earlier.chat_template or tokenizer.eos_token != earlier.eos_token
        else:
            _remove(folder, TOKENIZER_PATTERNS)
            shutil.copytree(after, folder, dirs_exist_ok=True)
            is_new = True
    if not isinstance(tokenizer, PreTrainedTokenizerBase):  # an image processor alone
        return SideFiles(None)
    return SideFiles(tokenizer, is_new, earlier is not None and tokenizer.eos_token != earlier.eos_token)


def _read_like(given: Any, source: Repo, trust_remote_code: bool) -> Any:
    """Return the source's tokenizer or processor, whichever `given` is, or None if the source has no readable one."""
    with contextlib.suppress(UsageError, OSError, ValueError):
        if isinstance(given, PreTrainedTokenizerBase):
            return read_tokenizer(source, trust_remote_code)
        if hasattr(given, "tokenizer"):
            return type(given).from_pretrained(source.name, **source.loading_options())
    return None


def _differ_only_in_settings(before: Path, after: Path) -> bool:
    """Whether two folders that transformers saved are equal apart from chat templates and tokenizer_config.json."""
    names = {file.name for folder in (before, after) for file in folder.iterdir()}
    for name in names - {TOKENIZER_SETTINGS, TEMPLATE_FILE, TEMPLATE_FOLDER}:
        if not ((before / name).is_file() and (after / name).is_file()):
            return False
        if not filecmp.cmp(before / name, after / name, shallow=False) and (
            name != "tokenizer.json" or _vocabulary(before / name) != _vocabulary(after / name)
        ):
            return False
    return True


def _vocabulary(path: Path) -> dict[str, Any]:
    """Return the content of a tokenizer.json without the truncation and padding left by the tokenizer's last call."""
    return json.loads(path.read_bytes()) | {"truncation": None, "padding": None}


def _write_settings(before: Path, after: Path, folder: Path) -> None:
    """Write what differs between two saved tokenizers into the source's files in `folder`."""
    old, new = (json.loads((each / TOKENIZER_SETTINGS).read_bytes()) for each in (before, after))
    changes = {key: value for key, value in new.items() if key not in _NOT_SETTINGS and old.get(key) != value}
    if _templates(before) != (templates := _templates(after)):
        _remove(folder, (TEMPLATE_FILE, f"{TEMPLATE_FOLDER}/*.jinja"))
        for name, text in templates.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        # Older releases keep the template in these, and some servers look there first.
        for name in (TOKENIZER_SETTINGS, "chat_template.json"):
            _update(folder / name, {"chat_template": templates.get(TEMPLATE_FILE)}, adds=False)
    _update(folder / TOKENIZER_SETTINGS, changes, adds=True)
    _update(folder / "special_tokens_map.json", changes, adds=False)


def _update(path: Path, changes: dict[str, Any], adds: bool) -> None:
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    if changes := {key: value for key, value in changes.items() if adds or key in settings}:
        write_json(settings | changes, path)


def _templates(folder: Path) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8") for path in folder.rglob("*.jinja")}


def _remove(folder: Path, patterns: tuple[str, ...]) -> None:
    for path in list(folder.rglob("*")):
        if path.is_file() and matches_any(path.relative_to(folder).as_posix(), patterns):
            path.unlink()


def limit_image_size(folder: Path, most_pixels: int | None) -> None:
    """Lower the pixel limit of the exported image processor to the limit that was used in training.

    Gemma 4's processor has a token budget and no pixel limit, so it is left unchanged.
    """
    for path in (folder / file for file in IMAGE_PROCESSOR_FILES if most_pixels and (folder / file).exists()):
        whole = json.loads(before := path.read_bytes())
        settings = whole.get("image_processor", whole)
        size = settings.get("size") if "merge_size" in settings else None  # elsewhere an edge is a length
        for part, least, most in (
            (settings, "min_pixels", "max_pixels"),
            (size or {}, "shortest_edge", "longest_edge"),
        ):
            if part.get(most):
                part[most] = min(part[most], max(most_pixels or 0, part.get(least) or 0))
        if whole != json.loads(before):
            write_json(whole, path)
