"""Showing the log's notes and warnings, for the command and for Python callers alike."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from swiftrl.messages import log


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # sys.stderr is looked up for each line, since a live progress display redirects it.
        try:
            print(prefix + self.format(record), file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


@contextmanager
def showing_notes() -> Iterator[None]:
    """A level or a handler that the caller has set stands."""
    level, handler = log.level, StderrHandler()
    streams = [getattr(found, "stream", None) for found in logging.getLogger().handlers if log.propagate]
    if not log.handlers and sys.stderr not in streams and sys.stdout not in streams:
        log.addHandler(handler)
    log.setLevel(level or (logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR))
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


@contextmanager
def without_notes() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
