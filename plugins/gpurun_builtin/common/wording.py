"""Small pieces of notes and messages."""

from collections.abc import Sequence


def some(items: Sequence[object], most: int = 8) -> str:
    """A list that stays short however many items there are."""
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quoted(text: str) -> str:
    return repr(text if len(text) <= 40 else f"{text[:37]}...")


def number(value: float) -> str:
    """A number as a class name: 3, not 3.0."""
    return str(int(value)) if value == int(value) else str(value)
