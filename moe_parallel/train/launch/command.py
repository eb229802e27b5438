"""The command that started a run, from which the command that resumes it is made."""

import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from moe_parallel.options.output import OutputOptions
from moe_parallel.redaction import redact_command


@dataclass(frozen=True)
class Command:
    words: list[str] | None  # None where each node has a command of its own
    options: OutputOptions

    @classmethod
    def of(cls, arguments: Sequence[str] | None, options: OutputOptions, name: str = "train") -> "Command":
        """Return the command that started this run, from the `arguments` of the command `name`.

        Under torchrun, that is torchrun's own command line.
        """
        if arguments is None or os.environ.get("GROUP_WORLD_SIZE", "1") != "1":
            return cls(None, options)
        if sys.argv[1:] in ([*arguments], [name, *arguments]):
            words = psutil.Process(os.getppid()).cmdline() if "TORCHELASTIC_RUN_ID" in os.environ else sys.orig_argv
            if words[len(words) - len(arguments) :] == [*arguments]:
                return cls(words, options)
        return cls(["moe-parallel", name, *arguments], options)

    def how_to_resume(self, folder: Path, has_checkpoint: bool) -> str:
        """Return the end of a message: a line that says what to do, and the command on a line of its own."""
        added = [] if self.options.output_dir else ["--output_dir", str(folder)]
        if self.options.named_checkpoint and not has_checkpoint:
            added += ["--overwrite_output_dir"]  # the run goes on from that checkpoint again
        elif self.options.resume_from_checkpoint is not True:
            added += ["--resume_from_checkpoint", "True"]
        if self.words is None:
            return "To resume, run the same command on every node" + (
                f", adding:\n  {shlex.join(added)}" if added else "."
            )
        words = redact_command(self.words)
        note = "" if words == self.words else ", with your secrets in the place of the asterisks"
        return f"To resume, run this command{note}:\n  {shlex.join([*words, *added])}"
