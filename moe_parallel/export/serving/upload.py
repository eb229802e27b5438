"""Uploading an export to the Hugging Face hub. huggingface_hub finds the token, which we never store."""

import glob
import re
import shlex
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.utils import validate_repo_id

from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError, first_line, logger, some, warn
from moe_parallel.export.serving.public import without_local_paths
from moe_parallel.files.model_folder import ADAPTER_FOLDER, MODEL_PATTERNS, SERVER_FOLDERS
from moe_parallel.files.partial import partial_path, remove_abandoned
from moe_parallel.redaction import remember_secret

_SECONDS_BETWEEN_SIGNS_OF_LIFE = 5


@dataclass(frozen=True)
class Repository:
    name: str  # OWNER/NAME
    private: bool


def open_repository(
    given: str | None, folder: Path, private: bool, sources: Iterable[str], uploaded_to: str | None = None
) -> Repository:
    """Create the repository if needed, and raise early any error that the upload would raise. One rank calls it.

    The upload replaces a model only in a repository that is `given`, or that this run has `uploaded_to` before.
    """
    name = given or folder.resolve().name
    try:
        validate_repo_id(name)
    except ValueError as error:
        raise UsageError(f"{name!r} is not a valid repository name. Give --hub_model_id OWNER/NAME.") from error
    if not (token := get_token()):
        raise UsageError("--push_to_hub needs a token with write access. Run hf auth login, or set HF_TOKEN.")
    remember_secret(token)
    api = HfApi()
    try:
        name = name if "/" in name else f"{api.whoami()['name']}/{name}"
        is_source = name.lower() in map(str.lower, sources)
        if not is_source:
            api.create_repo(name, private=private, exist_ok=True)
            api.auth_check(name, write=True)
        is_private = is_source or bool(api.repo_info(name).private)
        is_chosen = is_source or given is not None or name == uploaded_to
        in_the_way = [] if is_chosen else [file for file in api.list_repo_files(name) if file != ".gitattributes"]
    except Exception as error:
        raise UsageError(
            f"The hub repository {name} cannot be written: {first_line(error).rstrip('.')}. Check the network, "
            "--hub_model_id, and that the token has write access to the repository."
        ) from None
    if is_source:
        raise UsageError(f"The run reads {name}, which the upload would replace. Choose another --hub_model_id.")
    if in_the_way:
        raise UsageError(
            f"The hub repository {name} has the output folder's name and holds {some(in_the_way, 2)}, which the upload "
            f"may replace. Choose another --hub_model_id, or pass --hub_model_id {name} to replace its model."
        )
    if private and not is_private:
        raise UsageError(
            f"The hub repository {name} exists and is public. Choose another --hub_model_id, or pass "
            "--hub_private_repo False."
        )
    if is_private and not private:
        warn(f"The hub repository {name} exists and is private, so it stays private.")
    return Repository(name, is_private)


def upload(repository: Repository | None, folder: Path, files: Sequence[str]) -> None:
    """Upload just these files, in place of any earlier model. All ranks call it, and rank 0 has the repository."""
    failures: list[Exception] = []

    def work() -> None:
        try:
            if repository:
                _upload(repository, folder, files)
        except Exception as error:
            failures.append(error)

    # An upload may take longer than a collective may wait, so the ranks keep meeting. Ctrl-C does not wait for it.
    uploader = threading.Thread(target=work, daemon=True)
    uploader.start()
    while any(gather_objects(uploader.is_alive())):
        uploader.join(_SECONDS_BETWEEN_SIGNS_OF_LIFE)
    with raise_on_all_ranks():
        if failures:
            raise failures[0]


def _upload(repository: Repository, folder: Path, files: Sequence[str]) -> None:
    # A loader would take what is left of an earlier model for a part of this one.
    earlier = [*MODEL_PATTERNS, *(f"{subfolder}/adapter_*" for subfolder in (ADAPTER_FOLDER, *SERVER_FOLDERS))]
    patterns = list(dict.fromkeys(re.sub(r"^model-\d+-of-", "model-*-of-", glob.escape(file)) for file in files))
    public = _without_local_paths(folder, files)  # which stays after a failure, for the command that tries again
    try:
        HfApi().upload_folder(
            repo_id=repository.name,
            folder_path=public,
            allow_patterns=patterns,
            delete_patterns=earlier,
            commit_message="Upload with moe_parallel",
        )
    except Exception as error:
        words = ["hf", "upload", repository.name, str(public), ".", *(["--private"] if repository.private else [])]
        words += [*(f"--include={pattern}" for pattern in patterns), *(f"--delete={pattern}" for pattern in earlier)]
        raise UsageError(
            f"The upload to {repository.name} failed: {first_line(error).rstrip('.')}. The export in {folder} is "
            f"complete. To try again, run:\n  {shlex.join(words)}"
        ) from None
    remove_abandoned(folder)
    logger.info(f"Uploaded to the {'private' if repository.private else 'public'} hub repository {repository.name}.")


def _without_local_paths(folder: Path, files: Sequence[str]) -> Path:
    """Return the folder to upload.

    If a config names a local path, this is a temporary folder of rewritten configs and symlinks to the other files.
    """
    texts = {file: without_local_paths(folder / file) for file in files}
    if not any(texts.values()):
        return folder
    public = partial_path(folder / "upload")
    for file, text in texts.items():
        (public / file).parent.mkdir(parents=True, exist_ok=True)
        if text:
            (public / file).write_text(text)
        else:
            (public / file).symlink_to((folder / file).absolute())
    return public
