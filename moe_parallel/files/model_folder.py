"""Checking that a model may be written to a folder, and finding the files that an earlier model left there."""

import contextlib
import fnmatch
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from moe_parallel.distributed.process_group import get_rank
from moe_parallel.errors import UsageError, some
from moe_parallel.files.names import RUN
from moe_parallel.files.partial import remove_abandoned

LOCK = ".lock"
ADAPTER_FOLDER = "adapter"  # beside a merged model
SERVER_FOLDERS = ("vllm", "sglang")  # beside a PEFT adapter, with the form that each of them loads
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_config.json")

# The files that loaders start from.
ENTRY_FILES = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
_WEIGHT_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
MODELOPT_CONFIG = "hf_quant_config.json"
_CONFIG_FILES = ("config.json", "generation_config.json", "adapter_config.json", MODELOPT_CONFIG)
TEMPLATE_FILE, TEMPLATE_FOLDER = "chat_template.jinja", "additional_chat_templates"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.json", TEMPLATE_FILE, TEMPLATE_FOLDER),
)
MODEL_PATTERNS = (*ENTRY_FILES, "model-*-of-*.safetensors", *_CONFIG_FILES, *TOKENIZER_FILES, *PROCESSOR_FILES)
LICENCE_PATTERNS = ("LICEN[CS]E*", "NOTICE*", "USAGE_POLICY*", "USE_POLICY*")
CARD = "README.md"
# A line of our model card. It lists the files of the export that could otherwise be taken for the user's own.
_CARD_MARK = (
    "<!-- The next export of moe_parallel to this folder replaces these files, unless this line is removed: {} -->"
)


def card_mark(folder: Path) -> str:
    """Return the model card's line that lists the card, licences and code files of the export in `folder`."""
    return _CARD_MARK.format(json.dumps([CARD, *sorted(filter(_is_licence_or_code, os.listdir(folder)))]))  # noqa: PTH208


def is_users_own(file: Path) -> bool:
    """Whether an export has to leave this file in its place: a README.md or a licence that is not from an export."""
    return (file.name == CARD or _is_licence(file.name)) and file.is_file() and file not in _marked_files(file.parent)


def _marked_files(folder: Path) -> list[Path]:
    text = (folder / CARD).read_text(encoding="utf-8", errors="replace") if (folder / CARD).is_file() else ""
    before, after = map(re.escape, _CARD_MARK.split("{}"))
    names = re.findall(r'"([^"/]+)"', "".join(re.findall(f"{before}(.*){after}", text)))
    return [folder / name for name in names if name == CARD or _is_licence_or_code(name)]


def _is_licence(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in LICENCE_PATTERNS)


def _is_licence_or_code(name: str) -> bool:
    return _is_licence(name) or name.endswith(".py")


def is_model_file(name: str) -> bool:
    known = name in (*ENTRY_FILES, *_CONFIG_FILES, *TOKENIZER_FILES, *PROCESSOR_FILES)
    return known or bool(_WEIGHT_SHARD.fullmatch(name))


def is_of_an_export(name: str) -> bool:
    return is_model_file(name) or name in SERVER_FOLDERS


def holds_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ENTRY_FILES)


def superseded_files(folder: Path, with_tokenizer: bool) -> list[Path]:
    """Return the files in `folder` that a loader would mistake for parts of the next model written there.

    The entry files come first.
    """
    files = [folder / name for name in (*ENTRY_FILES, "adapter_config.json")]
    files += [file for file in folder.iterdir() if _WEIGHT_SHARD.fullmatch(file.name)]
    if holds_model(folder):
        files += [*_server_files(folder), *_config_files(folder), *_marked_files(folder)]
        if with_tokenizer:
            files += [folder / name for name in TOKENIZER_FILES if name != TEMPLATE_FOLDER]
            files += (folder / TEMPLATE_FOLDER).glob("*.jinja")
    return files


def _server_files(folder: Path) -> list[Path]:
    """Return the adapter files in the vLLM and SGLang subfolders.

    A subfolder that has a model card is an export of its own, and is skipped.
    """
    subfolders = [folder / name for name in SERVER_FOLDERS if not (folder / name / CARD).exists()]
    return [file for each in subfolders for name in ADAPTER_FILES if (file := each / name).is_file()]


def _config_files(folder: Path) -> list[Path]:
    """Return the paths of the model's config files. An adapter has no config.json, so one beside it is the user's."""
    of_a_model = ("config.json", MODELOPT_CONFIG)
    return [folder / name for name in _CONFIG_FILES if name not in of_a_model or _holds_whole_model(folder)]


def _holds_whole_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ENTRY_FILES if name not in ADAPTER_FILES)


def require_no_files_of_the_user(folder: Path, writes_whole_model: bool) -> None:
    """Refuse files that are named like a model's where there is no model, since an export would replace them."""
    if not folder.is_dir() or _holds_whole_model(folder):
        return
    names = sorted(filter(is_model_file, os.listdir(folder)))  # noqa: PTH208
    if holds_model(folder):
        names = [name for name in names if name == "config.json" and writes_whole_model]
    elif _marked_files(folder):  # an export was cut short as it moved its files in, of which the card is the first
        return
    if names:
        raise UsageError(
            f"--output_dir {folder} has {some(names)}, which is not part of a model in that folder, and which the "
            "export may replace. Move it away, or choose another folder."
        )


@contextlib.contextmanager
def replacing_model(folder: Path, sources: Iterable[str] = ()) -> Iterator[None]:
    """Remove, on rank 0, what is left of the earlier model and its adapter once the block has written a new model.

    Other files stay. So does an adapter that has no merged model beside it, belongs to another run, or is among the
    `sources`.
    """
    folders = [folder]
    if _has_companion_adapter(folder) and ADAPTER_FOLDER not in _entries_read(folder, sources):
        folders.append(folder / ADAPTER_FOLDER)
    folders = list(filter(holds_model, folders)) if get_rank() == 0 else []
    earlier = {file: _identity(file) for each in folders for file in _model_files(each)}
    yield
    for file, identity in earlier.items():
        if _identity(file) == identity:
            file.unlink(missing_ok=True)
    for each in reversed(folders):
        for emptied in (each / TEMPLATE_FOLDER, each):
            with contextlib.suppress(OSError):
                emptied.rmdir()


def check_output_dir(
    folder: Path, overwrite: bool, sources: Iterable[str] = (), replaces: Callable[[str], bool] = is_of_an_export
) -> None:
    """Refuse now, not after the training, a folder that is in use or that cannot be written.

    `sources` are the paths that are read, and `replaces` says of a name in the folder whether it may be replaced.
    """
    for source in sources:
        if os.path.exists(source) and os.path.realpath(source) == os.path.realpath(folder):  # noqa: PTH110
            raise UsageError(f"--output_dir {folder} is the folder that the run reads from. Choose another.")
        if doomed := sorted(filter(replaces, _entries_read(folder, [source]))):
            raise UsageError(
                f"The run reads {source}, and would replace or delete {folder / doomed[0]}. Choose another "
                "--output_dir, or move the input out of that folder."
            )
    remove_abandoned(folder)
    if folder.is_dir() and any(file.name != LOCK for file in folder.iterdir()) and not overwrite:
        raise UsageError(f"--output_dir {folder} is not empty. Choose another, or pass --overwrite_output_dir.")
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UsageError(f"--output_dir {folder} cannot be written: {error.strerror}. Choose another.") from error


def _has_companion_adapter(folder: Path) -> bool:
    """Whether the folder looks as --merge_lora leaves it."""
    adapter = folder / ADAPTER_FOLDER
    is_merged = holds_model(folder) and not (folder / "adapter_config.json").exists()
    return is_merged and not adapter.is_symlink() and not (adapter / RUN).exists()


def _entries_read(folder: Path, sources: Iterable[str]) -> set[str]:
    """Return the names of the entries of `folder` that a source's path leads through, also by way of symlinks.

    If a source is a folder, the paths of the files in it count too.
    """
    paths = [Path(source).absolute() for source in sources if os.path.exists(source)]  # noqa: PTH110
    paths += [file for path in paths if path.is_dir() for file in path.iterdir()]
    real = os.path.realpath(folder)
    return {
        step.name
        for path in paths
        for route in (path, Path(os.path.realpath(path)))
        for step in (route, *route.parents)
        if os.path.realpath(step.parent) == real
    }


def _model_files(folder: Path) -> list[Path]:
    files = [file for file in folder.iterdir() if is_model_file(file.name) and not file.is_dir()]
    files = [file for file in files if file.name not in _CONFIG_FILES]
    files += [*_config_files(folder), *_marked_files(folder)]
    return [*files, *(folder / TEMPLATE_FOLDER).glob("*.jinja")]


def _identity(file: Path) -> tuple[int, int] | None:
    try:
        status = file.lstat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


def write_json(settings: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
