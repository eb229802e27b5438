"""Running `eval` and `generate` on ranks that exist already."""

import contextlib
import io

from moe_parallel.cli import args
from moe_parallel.distributed.process_group import join_process_group
from tests.train.jobs import EXACT


def command(cls, show, words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as notices:
        show(args.parse(cls, [*map(str, words), *EXACT.split()]), join_process_group())
    return out.getvalue(), notices.getvalue()
