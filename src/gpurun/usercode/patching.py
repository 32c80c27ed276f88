"""Wraps a library's function for a while."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def wrapping(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Has calls of a function or a method go to `wrapper`, with the original as a first argument.

    Whoever imports the function meanwhile keeps one that then acts as the original.
    """
    original = getattr(owner, name)
    is_active = True

    @functools.wraps(original)
    def stand_in(*arguments: Any, **keywords: Any) -> Any:
        if is_active:
            return wrapper(original, *arguments, **keywords)
        return original(*arguments, **keywords)

    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        is_active = False
        if getattr(owner, name) is stand_in:
            setattr(owner, name, original)
