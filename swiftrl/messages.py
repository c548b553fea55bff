"""How swiftrl speaks to its user: a log for notes and warnings, one exception for mistakes, and suggestions."""

import logging
from collections.abc import Iterable
from difflib import get_close_matches

log = logging.getLogger("swiftrl")


class UserError(Exception):
    """Something the user can put right. The message names the thing, the cause and the way out."""


def nearest(word: str, candidates: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    matches = get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing."""
    match = nearest(word, candidates)
    return f" Did you mean {match}?" if match else ""
