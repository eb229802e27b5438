"""A run's record of itself, in run.json: its options, whether it has finished, and where it has uploaded to."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_parallel.errors import some, writing_to
from moe_parallel.export.serving.description import Export
from moe_parallel.files.names import RUN
from moe_parallel.files.partial import claimed, flush, partial_path
from moe_parallel.train.resume import Identity, describe_changes


@dataclass(frozen=True)
class Finish:
    """The entry that a finished run leaves in its record. The field names are part of the record's format."""

    step: int
    started: str  # the time of its first attempt, which a chat template may put into the tokens
    settings: Identity  # from `settings_of`
    export: Export | None
    is_uploaded: bool = False

    def differences(self, settings: Identity, folder: Path) -> list[str]:
        """Say why a run with these `settings` would not leave the folder as it is."""
        found = list(describe_changes(self.settings, settings).values())
        needed = [file for file in (self.export.files if self.export else ()) if not file.endswith(".md")]
        if missing := [file for file in needed if not (folder / file).exists()]:
            found.append(f"its export lacks {some(missing, 2)}")
        return found


@dataclass(frozen=True)
class Record:
    is_unfinished: bool = False  # a run of release 0.2.0 is neither this nor finished
    finish: Finish | None = None
    uploaded_to: str | None = None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # of its last attempt

    def has_options(self, flags: Mapping[str, Any]) -> bool:
        return self.options == json.loads(json.dumps(flags))


def settings_of(identity: Identity, flags: Mapping[str, Any], source: str | None, evaluation: str | None) -> Identity:
    """Return all settings that decide a run's result, as JSON values.

    `flags` are the options that decide it. `source` is a digest of the pretrained weights, and `evaluation` one of the
    evaluation data, if that chooses the best model.
    """
    options = {f"--{name}": value for name, value in flags.items()}
    digests = {"weights": source, "evaluation": evaluation}
    return json.loads(json.dumps(identity | {"options": options, "digests": digests}))


def read_record(folder: Path) -> Record:
    stored = _read(folder)
    if finish := stored.get("finished"):
        known = {field.name for field in dataclasses.fields(Export)}
        export = finish["export"] and Export(**{key: value for key, value in finish["export"].items() if key in known})
        finish = Finish(**finish | {"export": export})
    return Record("finished" in stored and not finish, finish, stored.get("uploaded_to"), stored.get("options", {}))


def update_record(folder: Path, **values: Any) -> None:
    """Update the record with `values`. The file is replaced atomically, so a crash leaves the old or the new record."""
    with writing_to(folder), claimed(partial_path(folder / RUN)) as partial:
        partial.write_text(json.dumps(_read(folder) | values, default=dataclasses.asdict))
        flush(partial)
        partial.replace(folder / RUN)


def _read(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / RUN).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
