"""The tool of the works that call one. Every turn is read as a call of it, whatever the model writes."""

from typing import Any


def calculate(expression: str) -> str:
    """Evaluate an arithmetic expression.

    Args:
        expression: Such as 12 * (3 + 4).
    """
    return "48 / 2 = 24"


_CALL = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": "48 / 2"}}}
ALWAYS_CALLS: dict[str, Any] = {
    "defaults": {"role": "assistant", "tool_calls": [_CALL]},
    "start_anchor_pattern": r"\Z",
    "fields": {"content": {"content": "text"}},
}
"""A response template, with which both sides' tokenizers parse a turn."""
