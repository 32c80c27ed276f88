"""Lets the seeds of one setting in a sweep decide once what they have in common."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from gpurun.contract.messages import Inbox, Message, send

Value = TypeVar("Value")


class Shared:
    """The decisions that runs have made so far. The runs must differ only in their seeds."""

    def __init__(self) -> None:
        self._decisions: dict[Hashable, tuple[Any, list[Message]]] = {}

    def once(self, key: Hashable, decide: Callable[[], Value]) -> Value:
        """Returns the decision for this key, made now or earlier, and sends its messages."""
        if key not in self._decisions:
            with Inbox() as inbox:
                value = decide()
            self._decisions[key] = (value, inbox.take())
        decision: Value
        decision, messages = self._decisions[key]
        for message in messages:
            send(message)
        return decision
