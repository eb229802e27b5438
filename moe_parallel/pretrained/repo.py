"""Where a model's or an adapter's files are: in a folder, or in a repository on the hub at one commit.

Pinning a repository takes one request, and one more the first time that its commit is seen. After that a cached file
takes none, and neither does a file that the commit lacks.
"""

import contextlib
import dataclasses
import fnmatch
import functools
import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self

import xxhash
from huggingface_hub import HfApi, constants, hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from transformers.utils import CONFIG_NAME

from moe_parallel.distributed.process_group import gather_objects, get_rank
from moe_parallel.errors import UsageError, first_line, setting
from moe_parallel.files.names import cache_folder
from moe_parallel.files.partial import claimed, partial_path
from moe_parallel.progress import working_on

PathLike = str | os.PathLike[str]


class HubFailure(UsageError):
    """The hub gave no answer about a file that may well exist, so no caller may treat the file as absent."""


class UnknownRevision(UsageError):
    """The repository has no such branch, tag or commit."""


@dataclass(frozen=True)
class Repo:
    name: str  # a folder, or OWNER/NAME
    revision: str | None = None  # a branch, a tag or a commit. Once the repository is pinned, it is a commit.
    listed: frozenset[str] | None = field(default=None, compare=False, repr=False)  # that commit's files, if known

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", os.fspath(self.name))

    def __str__(self) -> str:
        return self.name

    @property
    def is_local(self) -> bool:
        return self.name.startswith((".", "/")) or Path(self.name).exists()

    @property
    def commit(self) -> str | None:
        return self.revision if not self.is_local and re.fullmatch("[0-9a-f]{40}", self.revision or "") else None

    def absolute(self) -> Self:
        """Return the repository with a local path made absolute, so that it is valid in any working directory."""
        return type(self)(str(Path(self.name).resolve())) if Path(self.name).exists() else self

    def pinned(self, entry: str = CONFIG_NAME) -> Self:
        """Return the repository at the commit that its revision names now. `entry` names one of its small files."""
        if self.is_local:
            if self.revision not in (None, "main"):
                flag = setting("model_revision")
                raise UsageError(f"{self.name} is a folder, and only a model on the hub has a {flag}. Leave that out.")
            return type(self)(self.name)
        if self.listed is not None:
            return self
        # A download also records the commit in the cache, where HF_HUB_OFFLINE finds it.
        return self._at_commit_of(_download(self.name, self.revision, entry), entry)

    def pinned_by_cache(self) -> Self:
        """Return the repository at the commit that transformers has last loaded from it, whatever the hub has now."""
        if self.is_local or self.listed is not None:
            return self
        with contextlib.suppress(HFValidationError):
            path = try_to_load_from_cache(self.name, CONFIG_NAME, revision=self.revision)
            return self._at_commit_of(path if isinstance(path, str) else None, CONFIG_NAME)
        return self

    def cached_commits(self) -> list[Self]:
        """Return the repository at each commit that the default cache has a file of."""
        snapshots = Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}", "snapshots")
        return [type(self)(self.name, path.name) for path in sorted(snapshots.glob("*"))]

    def _at_commit_of(self, path: str | None, file: str) -> Self:
        if path is None:  # whoever reads the file says that it is missing
            return self
        commit = Path(path).parent.name
        listed = _list_files(self.name, commit)
        return dataclasses.replace(self, revision=commit, listed=listed if listed and file in listed else None)

    def file(self, name: str) -> str | None:
        """Return the path of a file, which is fetched if need be, or None if there is no such file."""
        if self.is_local:
            return str(Path(self.name, name)) if Path(self.name, name).is_file() else None
        if self.listed is None:
            return _download_once(self.name, self.revision, name)
        if name not in self.listed:
            return None
        if path := _download(self.name, self.revision, name):
            return path
        where = "the cache lacks it. Run once without HF_HUB_OFFLINE" if is_offline_mode() else "the hub lacks it now"
        raise HubFailure(f"{self.name} has {name}, but {where}.")

    def fetch(self, patterns: Collection[str]) -> None:
        """Fetch the repository's listed files that match any of the `patterns`."""
        for name in sorted(self.listed or ()):
            if matches_any(name, patterns):
                self.file(name)

    def loading_options(self, runs_its_code: bool = False) -> dict[str, Any]:
        """Return the keywords for a `from_pretrained` of transformers, once the files that it reads are fetched.

        A model's own code may import more from the hub.
        """
        if self.is_local:
            return {}
        return {"revision": self.revision or "main", "local_files_only": self.listed is not None and not runs_its_code}


def pinned_on_all_ranks(repo: Repo, entry: str = CONFIG_NAME) -> Repo:
    """Have rank 0 ask the hub, and give its commit to every rank that names the same repository. All ranks call it."""

    def attempt() -> Repo | UsageError:
        try:
            return repo.pinned(entry)
        except UsageError as error:
            return error

    asked, answer = gather_objects((repo, attempt()) if get_rank() == 0 else None)[0]
    # Another node may have the same model in a folder of its own.
    if get_rank() and (repo != asked or repo.is_local or (isinstance(answer, Repo) and not answer.commit)):
        answer = attempt()
    if error := next(filter(None, gather_objects(answer if isinstance(answer, UsageError) else None)), None):
        raise error
    return answer


def matches_any(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _list_files(name: str, commit: str) -> frozenset[str] | None:
    """Return a commit's files, or None if the hub does not list them. They never change, so they are cached."""
    key = xxhash.xxh3_128_hexdigest(f"{constants.ENDPOINT} {name} {commit}".encode())
    path = cache_folder() / "hub" / f"{key}.json"
    with contextlib.suppress(OSError, ValueError):
        return frozenset(json.loads(path.read_bytes()))
    try:
        files = HfApi().list_repo_files(name, revision=commit)
    except Exception:  # the HTTP library's own are no OSError. Each file is then asked for by its name.
        return None
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with claimed(partial_path(path)) as partial:
            partial.write_text(json.dumps(files))
            partial.replace(path)
    return frozenset(files)


def _download(name: str, revision: str | None, file: str) -> str | None:
    """Return the cached path of a file on the hub, which is downloaded if necessary, or None if the file is absent.

    A file counts as absent only if the hub answers 404 or has done so before, or if the user has set HF_HUB_OFFLINE.
    """
    try:
        with working_on(f"Downloading {file}"):
            return hf_hub_download(name, file, revision=revision)
    except RevisionNotFoundError:
        flag = setting("model_revision")
        raise UnknownRevision(
            f"{name} has no revision {revision}. Give {flag} a branch, tag or commit of it."
        ) from None
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise UsageError(
            f"{name} cannot be read. Check its name or path, and that you have access to it. ({first_line(error)})"
        ) from None
    except Exception as error:  # the HTTP library's own are no OSError
        # A mirror's 404 lacks the hub's own error code, and then comes as the cause of another error.
        answers = (each.response for each in (error, error.__cause__) if isinstance(each, HfHubHTTPError))
        is_not_found = any(answer.status_code == HTTPStatus.NOT_FOUND for answer in answers)
        cached = try_to_load_from_cache(name, file, revision=revision)  # a path, a marker that it is absent, or None
        if is_not_found or is_offline_mode() or (cached is not None and not isinstance(cached, str)):
            return None
        raise HubFailure(
            f"{file} of {name} cannot be fetched ({first_line(error.__cause__ or error)}). Try again. If the cache has "
            "the whole model, HF_HUB_OFFLINE=1 runs without the hub."
        ) from None


_download_once = functools.cache(_download)
