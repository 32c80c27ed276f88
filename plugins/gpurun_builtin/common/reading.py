"""The rules by which a run reads its files. A stored run keeps those that it began with."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import gpurun

_VERSION = 2
_OF_RELEASE_0_2: Mapping[str, Any] = {"version": 1, "code_page": "cp1252"}


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Today's rules, but for what an earlier run has settled."""

    is_old: bool = False
    """The rules are those of release 0.2.0."""
    is_old_resume: bool = False
    """It must give an old run's very rows, even without those that stray quotes swallowed."""
    code_page: str | None = None
    """The encoding of a file that is not in Unicode. None detects it."""

    @classmethod
    def for_predict(cls, stored: Mapping[str, Any] | None) -> "Reading":
        """Returns the rules by which a run reads new inputs.

        `stored` is what `as_json` gave. The runs of release 0.2.0 have none.
        """
        stored = stored or _OF_RELEASE_0_2
        return cls(is_old=stored["version"] == 1, code_page=stored["code_page"])

    @classmethod
    def for_resume(cls, stored: Mapping[str, Any] | None) -> "Reading":
        """Returns the rules by which a run finds its own rows again."""
        reading = cls.for_predict(stored)
        return replace(reading, is_old_resume=reading.is_old)

    @classmethod
    def for_training(cls, asked: int | None, context: gpurun.Context) -> "Reading":
        """Returns the rules for a data set's `build`. `asked` is its option `reading`."""
        if asked == 1:
            return cls.for_resume(None)
        if context.state is None:
            return cls()
        stored = context.state.get("reading")
        if context.restoring:
            return cls.for_resume(stored)
        # The weights that it starts from know their names and labels as that run spelled them.
        return cls(code_page=cls.for_predict(stored).code_page)

    def after(self, encoding: str | None) -> "Reading":
        """Returns the rules for the run's other files, once one was found to be in `encoding`."""
        if encoding is None or encoding.startswith("utf"):
            return self
        return replace(self, code_page=encoding)

    def as_json(self) -> dict[str, Any]:
        version = 1 if self.is_old else _VERSION
        return {"version": version, "code_page": self.code_page}
