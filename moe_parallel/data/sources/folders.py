"""Choosing the data files among a folder's files."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from moe_parallel.errors import UsageError, either, logger, some

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".parquet", ".arrow")

_NAMES_SHOWN = 20
_SPLIT_WORDS = {"train": "train(ing)?", "test": "test(ing)?", "validation": "val(id|idation)?|dev|eval(uation)?"}
_HIDDEN = re.compile(r"\.|~\$|__MACOSX$|__pycache__$|node_modules$|venv$|site-packages$|.*\.(dist|egg)-info$|wandb$")
# What a repository, a model or a run keeps beside its data.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|changelog|citation)([-_.].*)?\.txt|(readme|licen[cs]e|changelog)\.\w+"
    r"|((dev|test|docs?|extra)[-_])?(requirements|constraints)([-_].*)?\.txt"
    r"|(notice|authors|contributors|changes|notes|manifest|robots|cmakelists|vocab|merges|\w*sums)\.txt"
    r"|(dataset_infos?|dataset[-_]metadata|metadata|manifest|package(-lock)?|(\w+_)?config|stats|statistics)\.json"
    r"|(tokenizer|vocab|special_tokens_map|added_tokens|run|expert_load)\.json|metrics\.jsonl",
    re.IGNORECASE,
)


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def files_of_folder(folder: Path, split: str | None, splits: Sequence[str]) -> list[Path]:
    """Return the folder's data files.

    If the files are named after splits, return only those of `split`, or else of the first of `splits` that is present.
    """
    files: list[Path] = []
    others: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=_refuse_unreadable):
        passed_over = [name for name in folders if _HIDDEN.match(name) or Path(parent, name).is_symlink()]
        folders[:] = [name for name in folders if name not in passed_over]
        others += [Path(parent, name) for name in passed_over]
        for path in (Path(parent, name) for name in names):
            (files if suffix_of(path) in SUFFIXES and _may_be_data(path) else others).append(path)
    if not files:
        raise UsageError(f"The folder {folder} has no {either(SUFFIXES)} file of data. Name the data file itself.")
    files.sort()
    _say_left_out(str(folder), [str(path.relative_to(folder)) for path in sorted(others)])

    # A folder that is laid out like a data set's repository must not give its test split to the training.
    named = {file: _split_of(str(file.relative_to(folder))) for file in files}
    if not (split or any(named.values())):
        return files
    chosen = (_split_of(split) or split) if split else next((s for s in splits if s in named.values()), splits[0])
    if chosen not in named.values():
        raise UsageError(
            f"{folder} has files that are named after splits, but none for the {chosen} split. Name the data files "
            "themselves."
        )
    if left_out := [str(file.relative_to(folder)) for file in files if named[file] != chosen]:
        logger.info(f"Using the {chosen} split of {folder}, and leaving out {some(left_out, _NAMES_SHOWN)}.")
    return [file for file in files if named[file] == chosen]


def files_of_glob(pattern: str, matches: list[str]) -> list[str]:
    """Return the data files among a glob's matches, or the matched folders if it matches no file."""
    if not (files := [match for match in matches if Path(match).is_file()]):
        return matches
    files = [file for file in files if _may_be_data(Path(file))] or files
    parents = {str(parent) for file in files for parent in Path(file).parents}
    _say_left_out(pattern, sorted({str(Path(match)) for match in set(matches) - set(files)} - parents))
    return files


def _may_be_data(path: Path) -> bool:
    return path.is_file() and not (_HIDDEN.match(path.name) or _NOT_DATA.fullmatch(path.name))


def _say_left_out(source: str, names: list[str]) -> None:
    if names:
        logger.info(
            f"In {source}, these are not read: {some(names, _NAMES_SHOWN)}. If one of them is data, give its path "
            "separately."
        )


def _split_of(name: str) -> str | None:
    for split, word in _SPLIT_WORDS.items():
        if re.search(rf"(?<![a-z])({word})(set)?(?![a-z])", name.lower()):
            return split
    return None


def _refuse_unreadable(error: OSError) -> None:
    raise UsageError(f"{error.filename} cannot be read ({error.strerror}). Check its permissions.") from error
