"""Keeps tokens and passwords out of what a run writes or sends.

A secret is stored as ${secret:NAME}, and is read again from the environment variable NAME. That is
the variable that it came from, or else one that is named after its key.
"""

import functools
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from gpurun.contract.errors import InputError

_PLACEHOLDER = re.compile(r"\$\{secret:(\w+)\}")
# As in "Bearer TOKEN", of which the environment has only the token.
_WITH_A_SCHEME = re.compile(rf"\w+ {_PLACEHOLDER.pattern}")
_OWN_PREFIX = "GPURUN_SECRET_"
_SHORTEST = 6
_SECRET_NAME = re.compile(
    r"auth|cookie|pgpassword|(.*_)?(token|password|passwd|pwd|passphrase|secret|authorization"
    r"|(api|access|secret|private|auth|license|client|account)_?key)"
)
# An option such as low_pass is none, so these count only in capitals.
_SECRET_VARIABLE = re.compile(r"[A-Z\d_]+_(PASS|AUTH|PAT)")
_SPECIAL_TOKEN = re.compile(
    r"(.*_)?(pad|padding|eos|bos|sos|eot|unk|unknown|oov|sep|cls|mask|blank|space|start|end|stop"
    r"|init|special|first|last|next|per|image)_token"
)
# Unlike a tokenizer's <s>, [CLS] or "word".
_ACCESS_TOKEN = re.compile(r"[^<>\[\]\s]{8,}|(?=.*\d)\w{6,}")
_RANDOM = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z\d]{16,}")
# Where a text holds a secret whatever its name: in a URL, in a header, or as a service issues it.
_UNNAMED = re.compile(
    r"://(?:\$\{secret:\w+\}|[^/\s:])*(?<!\$\{secret):(?!\d+/)(?P<password>\S+)@"
    r"|[?&](?:key|sig|[\w-]*[Ss]ignature)=(?P<key>[^\s&\"']{8,})"
    r"|\bBearer (?P<bearer>[\w.~+/=-]{8,})"
    r"|\b(?P<token>(?:hf|gh[pousr]|github_pat|glpat|sk)[_-](?=[\w-]*[A-Za-z\d]{16})[\w-]+)"
)
_NAMED = re.compile(
    r"""(?<![\w-]) (?= (?P<name>[\w-]+)
    (?: ["']?\s*[=:]\s*["'](?P<quoted>[^"']+)["'] | =(?P<bare>[^\s&;,"'()]+) ) )""",
    re.VERBOSE,
)


def is_secret(name: str, value: object) -> bool:
    """Whether a value is a secret, going by the name of its option or variable."""
    if not (isinstance(value, str) and value) or is_stored_in(value):
        return False
    if name.lower().endswith("key") and _RANDOM.search(value):
        return True
    # os.path, since a Path raises on some text that is no path.
    if not _names_a_secret(name) or (os.path.isabs(value) and os.path.exists(value)):  # noqa: PTH110, PTH117
        return False
    return not name.lower().endswith("token") or bool(_ACCESS_TOKEN.fullmatch(value))


@functools.lru_cache(maxsize=4096)
def _names_a_secret(name: str) -> bool:
    if _SECRET_VARIABLE.fullmatch(name):
        return True
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
    return bool(_SECRET_NAME.fullmatch(words)) and not _SPECIAL_TOKEN.fullmatch(words)


def masked(value: Any, key: str = "", suspects_all_variables: bool = False) -> Any:
    """Returns text, or JSON at this key, with a placeholder for each secret.

    With `suspects_all_variables`, so does the value of any environment variable that looks random.
    """
    masker = _Masker(suspects_all_variables)
    # Twice, since a secret may be repeated in a text that comes before its own key.
    return masker.mask(masker.mask(value, key), key)


def blanked(value: Any) -> Any:
    """Returns JSON with one mark for every secret, whichever variable that has come from."""
    return json.loads(_PLACEHOLDER.sub("***", json.dumps(masked(value))))


def restored(value: Any, known: Mapping[str, str] = os.environ) -> Any:
    """Undoes `masked`, for the secrets that are known by their variables."""
    if isinstance(value, dict):
        return {restored(name, known): restored(item, known) for name, item in value.items()}
    if isinstance(value, list):
        return [restored(item, known) for item in value]
    if isinstance(value, str):
        return _PLACEHOLDER.sub(lambda found: known.get(found[1], found[0]), value)
    return value


def recovered(stored: Any, whole: Any) -> dict[str, str]:
    """Returns the secrets of a masked JSON value by their variables, from the whole value."""
    pieces = _PLACEHOLDER.split(json.dumps(stored, sort_keys=True))
    pattern = "(.+?)".join(map(re.escape, pieces[::2]))
    found = re.fullmatch(pattern, json.dumps(whole, sort_keys=True))
    if not found:
        return {}
    texts = (json.loads(f'"{text}"') for text in found.groups())
    return dict(zip(pieces[1::2], texts, strict=True))


def is_stored_in(value: object) -> bool:
    """Whether the value is a text that has been masked."""
    return isinstance(value, str) and bool(_PLACEHOLDER.search(value))


def missing(value: object) -> str:
    """Names the variables that the value's placeholders stand for, and that are not set."""
    names = dict.fromkeys(_PLACEHOLDER.findall(repr(value)))
    return " and ".join(name for name in names if name not in os.environ)


def require(value: object, key: str | None = None) -> None:
    """Refuses a value that holds a secret which has not been given again."""
    variables = missing(value)
    if variables:
        problem = f"a run stores no secret. Give it again in the environment variable {variables}."
        raise InputError(problem, key=key)


def _spans(text: str) -> list[tuple[int, int, str]]:
    """Returns where a text has a secret, in order and with a name for each."""
    found = []
    for each in _UNNAMED.finditer(text):
        kind = str(each.lastgroup)
        found.append((*each.span(kind), kind))
    if "=" in text or ":" in text:
        for each in _NAMED.finditer(text):
            group = "quoted" if each["quoted"] else "bare"
            if is_secret(each["name"], each[group]):
                found.append((*each.span(group), each["name"]))
    spans: list[tuple[int, int, str]] = []
    for start, end, name in sorted(found):
        is_apart = not spans or start >= spans[-1][1]
        if is_apart and not is_stored_in(text[start:end]):
            spans.append((start, end, name))
    return spans


class _Masker:
    """Replaces the secrets that it recognises, and then the same text wherever it meets that."""

    def __init__(self, suspects_all_variables: bool) -> None:
        self._names: dict[str, str] = {}
        """The variable for each secret, by its text."""
        self._environment = dict(os.environ)
        for name, value in self._environment.items():
            is_named_so = is_secret(name, value) or name.startswith(_OWN_PREFIX)
            is_suspect = suspects_all_variables and _RANDOM.search(value) and value[0] != "/"
            has_a_password = "://" in value and _spans(value)
            if is_named_so or is_suspect or has_a_password:
                self._names.setdefault(value, name)
            if has_a_password:
                self._mask_spans(value, name)

    def mask(self, value: Any, key: str) -> Any:
        if isinstance(value, list | tuple):
            keys = [key, *(_key_after(item, key) for item in value)]
            return type(value)(map(self.mask, value, keys))
        if isinstance(value, dict):
            return {
                self._mask_known(name): self.mask(item, _key_of(name, value, key))
                for name, item in value.items()
            }
        if not isinstance(value, str):
            return value
        text = self._mask_known(value)
        if is_secret(key.rpartition(".")[2], value) and not _WITH_A_SCHEME.fullmatch(text):
            return self._placeholder(value, key)
        return self._mask_spans(text, key)

    def _mask_known(self, text: Any) -> Any:
        sought = [each for each in self._names if _is_distinctive(each) and each in str(text)]
        if not (sought and isinstance(text, str)):
            return text
        patterns = map(re.escape, sorted(sought, key=len, reverse=True))
        return re.sub("|".join([_PLACEHOLDER.pattern, *patterns]), self._replacement, text)

    def _replacement(self, found: re.Match[str]) -> str:
        if found[1]:
            return found[0]
        return self._placeholder(found[0], key="")

    def _mask_spans(self, text: str, key: str) -> str:
        for start, end, name in reversed(_spans(text)):
            secret_key = f"{key.rpartition('.')[2]}.{name}"
            text = text[:start] + self._placeholder(text[start:end], secret_key) + text[end:]
        return text

    def _placeholder(self, secret: str, key: str) -> str:
        if secret not in self._names:
            self._names[secret] = self._variable_for(secret, key)
        return f"${{secret:{self._names[secret]}}}"

    def _variable_for(self, secret: str, key: str) -> str:
        for name, value in self._environment.items():
            if value == secret and re.fullmatch(r"\w+", name) and len(secret) >= _SHORTEST:
                return name
        last_words = "_".join(filter(None, key.split(".")[-2:]))
        first_choice = _OWN_PREFIX + re.sub(r"\W", "_", last_words, flags=re.ASCII).upper()
        choices = [first_choice, *(f"{first_choice}_{n + 2}" for n in range(len(self._names)))]
        return next(name for name in choices if name not in self._names.values())


def _is_distinctive(secret: str) -> bool:
    """Whether a secret is sought in other text. A plain word, such as "mlflow", may mean itself."""
    is_a_word = secret.isalpha() and secret.islower() and len(secret) < 12
    return len(secret) >= _SHORTEST and not is_a_word


def _key_after(item: object, key: str) -> str:
    """Returns the dotted key of a list's next item. In a command line, that follows its option."""
    if isinstance(item, str) and re.fullmatch(r"--[\w-]+", item):
        return f"{key}.{item.removeprefix('--')}"
    return key


def _key_of(name: object, table: dict[Any, Any], key: str) -> str:
    """Returns the dotted key of a table's item. A sweep stores an override beside its key."""
    if name in ("value", "text") and isinstance(table.get("key"), str):
        return str(table["key"])
    return f"{key}.{name}"
