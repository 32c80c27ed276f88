"""The one channel for what gpurun tells the user while it works.

Any code calls `note` or `warn`. Whoever is in charge listens: a command shows each message, and a
run keeps its own in an `Inbox`, from which the recorder shows and stores them.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple, Self

Level = Literal["progress", "remark", "note", "warning"]


class Message(NamedTuple):
    level: Level
    text: str


Listener = Callable[[Message], None]


def _log(message: Message) -> None:
    """Listens when nobody else does, so that no warning is lost."""
    logger = logging.getLogger("gpurun")
    if message.level == "warning":
        logger.warning(message.text)
    else:
        logger.info(message.text)


_listener: ContextVar[Listener] = ContextVar("listener", default=_log)


def send(message: Message) -> None:
    _listener.get()(message)


def announce(text: str) -> None:
    """Tells what is being done now. It is shown at once, like a note, and never stored."""
    send(Message("progress", text))


def remark(text: str) -> None:
    """Tells of something that calls for nothing. It is stored, and only `show` prints it."""
    send(Message("remark", text))


def note(text: str) -> None:
    """Tells what was inferred or chosen. It is shown unless the user has asked for quiet."""
    send(Message("note", text))


def warn(text: str) -> None:
    """Tells of something that may make the result wrong. It is always shown."""
    send(Message("warning", text))


@contextmanager
def sent_to(listener: Listener) -> Iterator[None]:
    """Gives the messages that are sent inside to this listener alone."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


class Inbox:
    """Keeps the messages that are sent inside `with inbox:`, until they are taken."""

    def __init__(self) -> None:
        self.waiting: list[Message] = []
        self._outer: list[Listener] = []

    def __enter__(self) -> Self:
        self._outer.append(_listener.get())
        _listener.set(self._receive)
        return self

    def __exit__(self, *error: object) -> None:
        _listener.set(self._outer.pop())

    def _receive(self, message: Message) -> None:
        if message.level == "progress":
            self._outer[0](message)
        else:
            self.waiting.append(message)

    def texts(self, level: Level) -> list[str]:
        """Returns the waiting messages of one level, and leaves them waiting."""
        return [message.text for message in self.waiting if message.level == level]

    def take(self) -> list[Message]:
        taken = self.waiting
        self.waiting = []
        return taken
