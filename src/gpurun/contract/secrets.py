"""Keeps tokens and passwords out of what a run writes or sends.

A secret is stored as ${secret:NAME}, and is read again from the environment variable NAME. That is
the variable that it came from, or else one that is named after its key.
"""

import functools
import os
import re
from collections.abc import Iterator
from typing import Any

from gpurun.contract.errors import InputError

_PLACEHOLDER = re.compile(r"\$\{secret:(\w+)\}")
# As in "Bearer TOKEN", of which the environment has only the token.
_WITH_A_SCHEME = re.compile(rf"\w+ {_PLACEHOLDER.pattern}")
_OWN_PREFIX = "GPURUN_SECRET_"
# A shorter one is masked only where it stands under its name, since any text may hold it.
_SHORTEST_SOUGHT = 6
_SECRET_NAME = re.compile(
    r"(.*_)?(token|password|passwd|passphrase|secret|authorization|signature"
    r"|(api|access|secret|private|auth|license|client|account)_?key|pgpassword)"
)
_SPECIAL_TOKEN = re.compile(
    r"(.*_)?(pad|padding|eos|bos|eot|unk|unknown|oov|sep|cls|mask|blank|start|end|stop|init"
    r"|special|first|last|next|per|image)_token"
)
_IN_A_URL = r"(?<=://)[^/\s:@]*:(?P<password>[^/\s]+)(?=@)"
_QUOTED = r"""(?P<name>[\w-]+)["']?\]?(: ?str)?\s*[=:]\s*(?P<quote>["'])(?P<text>.+?)(?P=quote)"""
_BARE = r"""(?P<key>[\w-]+)=(?P<word>[^\s&;,"'()]+)"""
_IN_CODE = re.compile(rf"{_IN_A_URL}|(?<![\w-])(?={_QUOTED})")
_IN_TEXT = re.compile(rf"{_IN_A_URL}|(?<![\w-])(?={_QUOTED}|{_BARE})")


def is_secret(name: str, value: object) -> bool:
    """Whether a value is a secret, going by the name of its option or variable."""
    if not (_names_a_secret(name) and isinstance(value, str) and value) or is_stored_in(value):
        return False
    # A tokenizer's look like <s> or [CLS].
    return not (name.lower().endswith("token") and re.search(r"[<>\[\]\s]", value))


@functools.lru_cache(maxsize=4096)
def _names_a_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
    return bool(_SECRET_NAME.fullmatch(words)) and not _SPECIAL_TOKEN.fullmatch(words)


def masked(value: Any, key: str = "") -> Any:
    """Returns text, or JSON at this key, with a placeholder for each secret."""
    masker = _Masker()
    # Twice, since a secret may be repeated in a text that comes before its own key.
    return masker.mask(masker.mask(value, key), key)


def restored(value: Any) -> Any:
    """Undoes `masked`, for the secrets that the environment has."""
    if isinstance(value, dict):
        return {name: restored(item) for name, item in value.items()}
    if isinstance(value, list):
        return [restored(item) for item in value]
    if isinstance(value, str):
        return _PLACEHOLDER.sub(lambda found: os.environ.get(found[1], found[0]), value)
    return value


def is_stored_in(value: object) -> bool:
    """Whether the value is a text that has been masked."""
    return isinstance(value, str) and bool(_PLACEHOLDER.search(value))


def require(value: object, key: str | None = None) -> None:
    """Refuses a value that holds a secret which has not been given again."""
    missing = [name for name in _PLACEHOLDER.findall(repr(value)) if name not in os.environ]
    if missing:
        variables = " and ".join(dict.fromkeys(missing))
        problem = f"a run stores no secret. Give it again in the environment variable {variables}."
        raise InputError(problem, key=key)


def first_in_code(source: str) -> str | None:
    """Describes the first secret that Python source spells out, such as "line 3 sets token"."""
    for start, _, name in _spans(source, _IN_CODE):
        return f"line {source.count(chr(10), 0, start) + 1} has a value for {name}"
    return None


def _spans(text: str, pattern: re.Pattern[str]) -> Iterator[tuple[int, int, str]]:
    """Yields where a text has a secret in a URL or after its name, and that name."""
    if "=" not in text and ":" not in text:
        return
    end = 0
    for found in pattern.finditer(text):
        groups = found.groupdict()
        group = next(name for name in ("password", "text", "word") if groups.get(name))
        name = groups["name"] or groups.get("key") or "password"
        # Braces are an f-string's, which spells nothing out.
        is_a_template = pattern is _IN_CODE and "{" in found[group]
        if found.start(group) >= end and is_secret(name, found[group]) and not is_a_template:
            end = found.end(group)
            yield found.start(group), end, name


class _Masker:
    """Replaces the secrets that it recognises, and then the same text wherever it meets that."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        """The variable for each secret, by its text."""
        self._environment = dict(os.environ)
        for name, value in self._environment.items():
            is_named_so = is_secret(name, value) or name.endswith("KEY")
            has_a_password = "://" in value and any(_spans(value, _IN_TEXT))
            if is_named_so or has_a_password or name.startswith(_OWN_PREFIX):
                self._names.setdefault(value, name)
            if has_a_password:
                self._mask_spans(value, name)

    def mask(self, value: Any, key: str) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(self.mask(item, key) for item in value)
        if isinstance(value, dict):
            return {
                name: self.mask(item, _key_of(name, value, key)) for name, item in value.items()
            }
        if not isinstance(value, str):
            return value
        text = self._mask_known(value)
        if is_secret(key.rpartition(".")[2], value) and not _WITH_A_SCHEME.fullmatch(text):
            return self._placeholder(value, key)
        return self._mask_spans(text, key)

    def _mask_known(self, text: str) -> str:
        sought = [each for each in self._names if len(each) >= _SHORTEST_SOUGHT and each in text]
        if not sought:
            return text
        patterns = map(re.escape, sorted(sought, key=len, reverse=True))
        return re.sub("|".join([_PLACEHOLDER.pattern, *patterns]), self._replacement, text)

    def _replacement(self, found: re.Match[str]) -> str:
        if found[1]:
            return found[0]
        return self._placeholder(found[0], key="")

    def _mask_spans(self, text: str, key: str) -> str:
        for start, end, name in reversed(list(_spans(text, _IN_TEXT))):
            secret_key = f"{key.rpartition('.')[2]}.{name}"
            text = text[:start] + self._placeholder(text[start:end], secret_key) + text[end:]
        return text

    def _placeholder(self, secret: str, key: str) -> str:
        if secret not in self._names:
            self._names[secret] = self._variable_for(secret, key)
        return f"${{secret:{self._names[secret]}}}"

    def _variable_for(self, secret: str, key: str) -> str:
        for name, value in self._environment.items():
            if value == secret and re.fullmatch(r"\w+", name) and len(secret) >= _SHORTEST_SOUGHT:
                return name
        last_words = "_".join(filter(None, key.split(".")[-2:]))
        first_choice = _OWN_PREFIX + re.sub(r"\W", "_", last_words, flags=re.ASCII).upper()
        choices = [first_choice, *(f"{first_choice}_{n + 2}" for n in range(len(self._names)))]
        return next(name for name in choices if name not in self._names.values())


def _key_of(name: object, table: dict[Any, Any], key: str) -> str:
    """Returns the dotted key of a table's item. A sweep stores an override beside its key."""
    if name in ("value", "text") and isinstance(table.get("key"), str):
        return str(table["key"])
    return f"{key}.{name}"
