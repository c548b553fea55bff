"""What can be wrong with a row, and the limits past which it is refused."""

import reprlib
from typing import Any

MAX_ROW_CHARS = 64 * 2**20
MAX_DOCUMENT_CHARS = 2**30
MAX_NESTING = 64
MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 256 * 2**20
MAX_IMAGES = 256
MAX_TURNS = 512


class BadRow(Exception):
    """The row is broken. `data.on_bad_row` decides what happens."""


class DamagedImage(BadRow):
    """PIL could not decode it, with the settings that it then had."""


class UnusableRow(Exception):
    """The row is sound but teaches nothing, so it is left out and counted."""


_short = reprlib.Repr()
_short.maxstring = _short.maxother = 60


def short_repr(value: Any) -> str:
    """A user's value, short enough for a message."""
    return _short.repr(value)
