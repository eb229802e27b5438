"""Fetching the files beside a model's weights and configs: its tokenizer, processor, code and licence."""

import functools
import json
from pathlib import Path
from typing import Any

from huggingface_hub import is_offline_mode
from huggingface_hub.utils import disable_progress_bars
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.utils import CONFIG_NAME

from moe_parallel.errors import warn
from moe_parallel.files.model_folder import LICENCE_PATTERNS, PROCESSOR_FILES, TEMPLATE_FOLDER, TOKENIZER_FILES
from moe_parallel.pretrained.files import TOKENIZER_PATTERNS
from moe_parallel.pretrained.repo import HubFailure, Repo, matches_any

# What releases call their code. Any other module comes along only if a config names it, for it may be the user's own.
_CODE_PATTERNS = ("modeling_*.py", "configuration_*.py", "tokenization_*.py", "*processing_*.py", "*_parser.py")
_PATTERNS = (*TOKENIZER_PATTERNS, *PROCESSOR_FILES, "*processor_config.json", *_CODE_PATTERNS, *LICENCE_PATTERNS)
TOKENIZER_SETTINGS = "tokenizer_config.json"


def fetch_side_files(repo: Repo) -> dict[str, Path]:
    """Return the path of each of a model's side files, by its name in the model's folder."""
    folder = Path(repo.name) if repo.is_local else _download(repo)
    paths = [*folder.iterdir(), *(folder / TEMPLATE_FOLDER).glob("*.jinja")]
    named = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    files = {file: path for file, path in named.items() if matches_any(file, _PATTERNS)}
    return files | {file: named[file] for file in _named_modules(folder) if file in named}


@functools.cache  # so that the export needs no network once the training has begun
def _download(repo: Repo) -> Path:
    """Download the model's side files, and return their folder in the cache.

    If the hub is unreachable, the cache must have every file that loading needs, so only a licence or a parser can be
    missing.
    """
    for file in (*TOKENIZER_FILES, *PROCESSOR_FILES):
        if file != TEMPLATE_FOLDER:
            repo.file(file)
    try:
        with disable_progress_bars():
            repo.fetch([*_PATTERNS, "*.py"])
    except HubFailure as error:
        warn(f"The export may lack its licence, or a module of the model's code. {error}")
    if repo.listed is None and not is_offline_mode():
        warn(f"The hub does not list the files of {repo}, so the export may lack its licence.")
    return Path(str(repo.file(CONFIG_NAME))).parent


def _named_modules(folder: Path) -> set[str]:
    """Return the files that define the classes in the configs' `auto_map`, and the files that those import."""
    configs = [
        folder / name for name in (CONFIG_NAME, TOKENIZER_SETTINGS, *PROCESSOR_FILES) if (folder / name).is_file()
    ]
    entries = [entry for path in configs for entry in _auto_map(path)]
    classes = [name for entry in entries for name in (entry if isinstance(entry, list) else [entry]) if name]
    modules = [path for name in classes if (path := folder / f"{name.rpartition('.')[0]}.py").is_file()]
    return {Path(file).name for module in modules for file in (module, *get_relative_import_files(module))}


def _auto_map(path: Path) -> list[Any]:
    """Return the entries of a config file's `auto_map`, which is a list instead of a dict in older tokenizers."""
    found = json.loads(path.read_bytes()).get("auto_map") or {}
    return list(found.values()) if isinstance(found, dict) else found
