"""Keeping other libraries' repeated log messages from burying ours."""

import contextlib
import logging
from collections.abc import Iterator

from moe_parallel.errors import is_main_process, logger

# Warnings of transformers that a user cannot act on: that a lone process has a process group, which each of our runs
# has, and that TRL decodes with a setting which the tokenizer ignores.
_MISLEADING = ("torch.distributed process group is initialized, but parallel_mode", "Ignoring clean_up_tokenization")


@contextlib.contextmanager
def logging_warnings_once() -> Iterator[None]:
    """Let the libraries that are imported by now log each of their warnings once, and only on rank 0."""
    named = [each for each in logging.root.manager.loggerDict.values() if isinstance(each, logging.Logger)]
    handlers = {handler for each in (logging.root, *named) if each is not logger for handler in each.handlers}
    filters = {handler: _FirstWarnings() for handler in filter(None, {*handlers, logging.lastResort})}
    for handler, own in filters.items():
        handler.addFilter(own)
    try:
        yield
    finally:
        for handler, own in filters.items():
            handler.removeFilter(own)


class _FirstWarnings(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        is_new = (text := str(record.msg)) not in self.seen and not text.startswith(_MISLEADING)
        self.seen.add(text)
        return is_new and is_main_process()
