"""How swiftrl speaks to its user: a log for notes and warnings, and one exception for mistakes."""

import logging

log = logging.getLogger("swiftrl")


class UserError(Exception):
    """Something the user can put right. The message names the thing, the cause and the way out."""
