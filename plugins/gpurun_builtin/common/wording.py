"""Small pieces of notes and messages."""

from collections.abc import Sequence


def some(items: Sequence[object], most: int = 8) -> str:
    """Lists the first items, and counts the rest."""
    shown = ", ".join(map(str, items[:most]))
    if len(items) <= most:
        return shown
    return f"{shown} and {len(items) - most:,} more"


def counted(count: int, noun: str) -> str:
    """Writes a count with its noun: 1 row, 2 rows."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def quoted(text: str) -> str:
    """Quotes a text, cut to 40 characters."""
    if len(text) > 40:
        text = f"{text[:37]}..."
    return repr(text)


def number(value: float) -> str:
    """Writes a number as a class name: 3, not 3.0."""
    if value == int(value):
        return str(int(value))
    return str(value)
