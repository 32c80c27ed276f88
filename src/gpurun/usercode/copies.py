"""A run's copy of the project's code: how it is laid out, and how a module is found in it.

Each folder that modules were imported from has its own copy: code, code-2, and so on. A file called
`.origin` in each names that folder.
"""

import ast
import functools
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gpurun.contract import secrets
from gpurun.contract.messages import warn
from gpurun.usercode.live import DEFINITIONS
from gpurun.usercode.moving import relocated

ORIGIN_FILE = ".origin"


@dataclass(frozen=True)
class SourceFile:
    """A module of the project, as it was when it was read."""

    path: Path
    """What was read, which may be in a run's copy."""
    relative: str
    """The path that the module's name stands for, such as nets/small.py."""
    content: bytes

    @property
    def root(self) -> Path:
        """The folder that its top-level package lies in."""
        return self.path.parents[self.relative.count("/")]

    @property
    def module_name(self) -> str:
        return self.relative.removesuffix(".py").removesuffix("/__init__").replace("/", ".")

    @property
    def package(self) -> str:
        """What its relative imports start from. Empty for a top-level module."""
        return self.relative.rpartition("/")[0].replace("/", ".")

    @property
    def original(self) -> Path:
        """The user's own file, beside which its data lies."""
        return original_of(self.path, self.root)


@dataclass(frozen=True)
class CodeSnapshot:
    """The project's files, laid out for a run folder."""

    places: dict[Path, str] = field(default_factory=dict)
    """Where in the run's folder each copied folder lies, and each file of a package."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The contents, by their paths in the run's folder."""


def is_copy(folder: Path) -> bool:
    return (folder / ORIGIN_FILE).is_file()


def copies_in(kept_in: Path) -> list[Path]:
    """Returns the copies in a run's or a sweep's folder."""
    return sorted(folder for folder in kept_in.glob("code*") if is_copy(folder))


def original_of(path: Path, root: Path) -> Path:
    """Returns the original of a path within `root`: itself, unless `root` is a copy."""
    if not is_copy(root):
        return path
    marked = next(folder for folder in (path, *path.parents) if is_copy(folder))
    origin = (marked / ORIGIN_FILE).read_text(encoding="utf-8").strip()
    return Path(relocated(origin, root.parent)) / path.relative_to(marked)


def lay_out(sources: Iterable[SourceFile], live_files: Mapping[str, bytes]) -> CodeSnapshot:
    """Gives each file its place in a run's folder, beside those of a notebook's objects."""
    sources = list(sources)
    code = CodeSnapshot(files=dict(live_files))
    roots = dict.fromkeys(source.root for source in sources)
    # Those that are copies first, so that they keep their names.
    for root in sorted(roots, key=lambda root: not is_copy(root)):
        code.places[root] = _name_for_copy(root, code)
        code.files[f"{code.places[root]}/{ORIGIN_FILE}"] = str(original_of(root, root)).encode()
    for source in sources:
        place = f"{code.places[source.root]}/{source.relative}"
        code.files[place] = source.content
        if not source.package:
            continue
        code.places[source.path] = place
        original = source.original
        if not original.as_posix().endswith(source.relative):
            # An editable install may give a package another name than its folder's.
            code.files[f"{place.rpartition('/')[0]}/{ORIGIN_FILE}"] = str(original.parent).encode()
    return code


def _name_for_copy(root: Path, code: CodeSnapshot) -> str:
    """Returns the name that a folder has as a copy already, or else the next free one."""
    taken = {name.partition("/")[0] for name in code.files}
    is_kept = is_copy(root) or (root / "definitions.py").match(DEFINITIONS)
    if is_kept and root.name not in taken:
        return root.name
    for name in code.places.values():
        if not is_kept and code.files[f"{name}/{ORIGIN_FILE}"] == str(root).encode():
            return name
    return next(name for name in _copy_names() if name not in taken)


def _copy_names() -> Iterator[str]:
    yield "code"
    for number in itertools.count(2):
        yield f"code-{number}"


def read_kept(kept_in: Path) -> dict[str, bytes]:
    """Reads the Python files that a run has kept, by their paths in its folder."""
    paths = [*kept_in.glob("code*/**/*.py"), *kept_in.glob(DEFINITIONS)]
    return {path.relative_to(kept_in).as_posix(): path.read_bytes() for path in paths}


def renumbered(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Names the copies' folders from `code` on. A trial's have the numbers of its sweep's."""
    folders = sorted({name.partition("/")[0] for name in files if name.startswith("code")})
    new_names = dict(zip(folders, _copy_names(), strict=False))
    renamed = {}
    for name, content in files.items():
        folder, _, relative = name.partition("/")
        renamed[f"{new_names.get(folder, folder)}/{relative}"] = content
    return renamed


def digest(files: Mapping[str, bytes]) -> str | None:
    """Hashes the Python files among these. None if there are none."""
    code = {name: content for name, content in sorted(files.items()) if name.endswith(".py")}
    if not code:
        return None
    return hashlib.sha256(repr(code).encode()).hexdigest()


def warn_of_secrets(files: Mapping[str, bytes]) -> None:
    """Warns of each file that spells out a secret, which its copy then holds too."""
    for name, content in files.items():
        found = secrets_in(content) if name.endswith(".py") else ()
        if found:
            line = min(line for line, _ in found)
            warn(
                f"The run's copy {name} seems to hold a secret, in line {line}. Read that from "
                "os.environ, and do not share this run."
            )


# By content, since each trial of a sweep keeps the same files.
@functools.lru_cache(maxsize=256)
def secrets_in(content: bytes) -> tuple[tuple[int, dict[str, object]], ...]:
    """Returns each constant of a module that holds a secret: its line, and its value by name."""
    try:
        nodes = list(ast.walk(ast.parse(content)))
    except (SyntaxError, ValueError):
        return ()
    named = [pair for node in nodes for pair in _named_values(node)]
    texts = [(name, value) for name, value in named if isinstance(value, ast.Constant)]
    texts += [("", node) for node in nodes if isinstance(node, ast.Constant)]
    given: list[dict[str, object]] = [{name: node.value} for name, node in texts]
    pairs = zip(texts, given, secrets.masked(given), strict=True)
    return tuple((node.lineno, old) for (_, node), old, new in pairs if old != new)


def _named_values(node: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    """Yields each value to which the node gives a name, with that name."""
    match node:
        case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, value):
            # The last word, as of self.token or os.environ["HF_TOKEN"].
            for name in re.findall(r"\w+", ast.unparse(target))[-1:]:
                yield name, value
        case ast.keyword(str() as name, value):
            yield name, value
        case ast.Dict(keys, values):
            for key, item in zip(keys, values, strict=True):
                yield str(getattr(key, "value", "")), item
        case ast.Call(args=[ast.Constant(str() as name), default]) if name.isupper():
            # As in os.getenv("HF_TOKEN", "...").
            yield name, default
        case ast.arguments(args=parameters, defaults=defaults):
            for parameter, default in zip(parameters[::-1], defaults[::-1], strict=False):
                yield parameter.arg, default
