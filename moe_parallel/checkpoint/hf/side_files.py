"""The files beside a model's weights and configs: its tokenizer, processor, code and licence.

They are the source's, byte for byte, but for what the user has changed in the tokenizer.
"""

import contextlib
import filecmp
import fnmatch
import functools
import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from transformers import PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.utils import CONFIG_NAME

from moe_parallel.checkpoint.hf.configs import write_json
from moe_parallel.checkpoint.hf.files import find_file, has_own_tokenizer_code, read_tokenizer
from moe_parallel.checkpoint.output_dir import (
    LICENCE_PATTERNS,
    PROCESSOR_FILES,
    TEMPLATE_FILE,
    TEMPLATE_FOLDER,
    TOKENIZER_FILES,
)
from moe_parallel.errors import UsageError, first_line, warn

_TOKENIZER_PATTERNS = (
    *(*TOKENIZER_FILES, f"{TEMPLATE_FOLDER}/*.jinja", "*.tiktoken", "tokenizer.model.v*"),
    *("tiktoken.model", "spiece.model", "sentencepiece*.model"),
)
# What releases call their code. Any other module comes along only if a config names it, for it may be the user's own.
_CODE_PATTERNS = ("modeling_*.py", "configuration_*.py", "tokenization_*.py", "*processing_*.py", "*_parser.py")
_PATTERNS = (*_TOKENIZER_PATTERNS, *PROCESSOR_FILES, "*processor_config.json", *_CODE_PATTERNS, *LICENCE_PATTERNS)
_SETTINGS, _SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
# What transformers notes of how a tokenizer was loaded or last called.
_NOT_SETTINGS = {"is_local", "local_files_only", "max_length", "stride", "truncation_strategy", "pad_to_multiple_of"}
_NOT_SETTINGS |= {"pad_token_type_id", "backend", "trust_remote_code"}


@dataclass(frozen=True)
class SideFiles:
    tokenizer: PreTrainedTokenizerBase | None
    has_new_tokenizer: bool = False  # with another template, or other tokens, than the source's
    has_new_eos_token: bool = False


def fetch_side_files(name: str) -> dict[str, Path]:
    """The path of each of a model's side files, by its name in the model's folder."""
    folder = Path(name) if Path(name).is_dir() else _download(name)
    paths = [*folder.iterdir(), *(folder / TEMPLATE_FOLDER).glob("*.jinja")]
    named = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    files = {file: path for file, path in named.items() if _matches(file, _PATTERNS)}
    return files | {file: named[file] for file in _named_modules(folder) if file in named}


@functools.cache  # so that the export needs no network once the training has begun
def _download(name: str) -> Path:
    """Without the hub, the cache has to have all that loading needs. Only a licence or a parser can then be missing."""
    for file in (*TOKENIZER_FILES, *PROCESSOR_FILES):
        if file != TEMPLATE_FOLDER:
            find_file(name, file)
    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=[*_PATTERNS, "*.py", CONFIG_NAME]))
    except OSError as error:
        warn(f"The hub does not list the files of {name}, so the export may lack its licence. ({first_line(error)})")
        return Path(str(find_file(name, CONFIG_NAME))).parent


def _named_modules(folder: Path) -> set[str]:
    """The files of the classes in the configs' `auto_map`, and those that they import."""
    configs = [folder / name for name in (CONFIG_NAME, _SETTINGS, *PROCESSOR_FILES) if (folder / name).is_file()]
    entries = [entry for path in configs for entry in _auto_map(path)]
    classes = [name for entry in entries for name in (entry if isinstance(entry, list) else [entry]) if name]
    modules = [path for name in classes if (path := folder / f"{name.rpartition('.')[0]}.py").is_file()]
    return {Path(file).name for module in modules for file in (module, *get_relative_import_files(module))}


def _auto_map(path: Path) -> list[Any]:
    """An older tokenizer's is a list."""
    found = json.loads(path.read_bytes()).get("auto_map") or {}
    return list(found.values()) if isinstance(found, dict) else found


def keep_tokenizer_class(tokenizer: PreTrainedTokenizerBase, trust_remote_code: bool, folder: Path) -> None:
    """For an adapter's folder. transformers may choose a tokenizer's class by a config.json, which that lacks."""
    if type(read_tokenizer(str(folder), trust_remote_code)).__name__ != type(tokenizer).__name__:
        tokenizer.save_pretrained(folder)


def write_side_files(source: str | None, given: Any, trust_remote_code: bool, folder: Path) -> SideFiles:
    """`given` is a tokenizer or a processor in place of the source's."""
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
            _remove(folder, _TOKENIZER_PATTERNS)
            shutil.copytree(after, folder, dirs_exist_ok=True)
            is_new = True
    if not isinstance(tokenizer, PreTrainedTokenizerBase):  # an image processor alone
        return SideFiles(None)
    return SideFiles(tokenizer, is_new, earlier is not None and tokenizer.eos_token != earlier.eos_token)


def _read_like(given: Any, source: str, trust_remote_code: bool) -> Any:
    """The source's own tokenizer or processor, or None if it has none that can be read."""
    with contextlib.suppress(UsageError, OSError, ValueError):
        if isinstance(given, PreTrainedTokenizerBase):
            return read_tokenizer(source, trust_remote_code)
        if hasattr(given, "tokenizer"):
            return type(given).from_pretrained(source)
    return None


def _differ_only_in_settings(before: Path, after: Path) -> bool:
    """Of two folders that transformers saved: whether all but the chat templates and tokenizer_config.json is equal."""
    names = {file.name for folder in (before, after) for file in folder.iterdir()}
    for name in names - {_SETTINGS, TEMPLATE_FILE, TEMPLATE_FOLDER}:
        if not ((before / name).is_file() and (after / name).is_file()):
            return False
        if not filecmp.cmp(before / name, after / name, shallow=False) and (
            name != "tokenizer.json" or _vocabulary(before / name) != _vocabulary(after / name)
        ):
            return False
    return True


def _vocabulary(path: Path) -> dict[str, Any]:
    """All of a tokenizer.json but the truncation and padding of its last call."""
    return json.loads(path.read_bytes()) | {"truncation": None, "padding": None}


def _write_settings(before: Path, after: Path, folder: Path) -> None:
    """Write what differs between two saved tokenizers into the source's files in `folder`."""
    old, new = (json.loads((each / _SETTINGS).read_bytes()) for each in (before, after))
    changes = {key: value for key, value in new.items() if key not in _NOT_SETTINGS and old.get(key) != value}
    if _templates(before) != (templates := _templates(after)):
        _remove(folder, (TEMPLATE_FILE, f"{TEMPLATE_FOLDER}/*.jinja"))
        for name, text in templates.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        # Older releases keep the template in these, and some servers look there first.
        for name in (_SETTINGS, "chat_template.json"):
            _update(folder / name, {"chat_template": templates.get(TEMPLATE_FILE)}, adds=False)
    _update(folder / _SETTINGS, changes, adds=True)
    _update(folder / _SPECIAL_TOKENS, changes, adds=False)


def _update(path: Path, changes: dict[str, Any], adds: bool) -> None:
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    if changes := {key: value for key, value in changes.items() if adds or key in settings}:
        write_json(settings | changes, path)


def _templates(folder: Path) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8") for path in folder.rglob("*.jinja")}


def _remove(folder: Path, patterns: tuple[str, ...]) -> None:
    for path in list(folder.rglob("*")):
        if path.is_file() and _matches(path.relative_to(folder).as_posix(), patterns):
            path.unlink()


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
