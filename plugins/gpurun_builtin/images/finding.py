"""Lists the image files below a folder, for training and for `predict` alike."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from PIL import Image

import gpurun
from gpurun_builtin.common import files, wording
from gpurun_builtin.common.reading import Reading

MAX_IMAGES = 20_000_000
# Pillow knows these only by their headers, or would hand them to Ghostscript.
_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")
# These adorn a folder, and are no part of its data.
_ICONS = (".cur", ".icns", ".ico")


@cache
def formats() -> list[str]:
    """Returns Pillow's names for the formats that it decodes."""
    Image.init()
    # Pillow tries them in turn.
    commonest_first = dict.fromkeys(["JPEG", "PNG", *Image.ID])
    return [name for name in commonest_first if name not in _NOT_DECODED]


@cache
def _suffixes() -> frozenset[str]:
    known = Image.registered_extensions()
    # JPEG's decoder also opens MPO.
    readable = frozenset(suffix for suffix, name in known.items() if name in (*formats(), "MPO"))
    return readable.difference(_ICONS)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def is_picture(name: str) -> bool:
    return _suffix(name) in _suffixes()


class Finder:
    """Finds images, and counts the other files that it passes."""

    def __init__(self, reading: Reading) -> None:
        self._follows_links = not reading.is_old
        self._suffixes = frozenset(files.IMAGE_SUFFIXES) if reading.is_old else _suffixes()
        self._count = 0
        self._others: Counter[str] = Counter()

    def below(self, folder: Path) -> Iterator[str]:
        """Yields the images below a folder, relative to it, in one order on every system."""
        for name in self._visible_files(folder):
            if _suffix(name) not in self._suffixes:
                self._others[_suffix(name) or "no ending"] += 1
                continue
            self._count += 1
            if self._count > MAX_IMAGES:
                raise gpurun.InputError(f"{folder} is over the limit of {MAX_IMAGES:,} images.")
            yield name

    @property
    def notes(self) -> list[str]:
        """Names the types of the files that are no images, or that Pillow cannot read."""
        if not self._others:
            return []
        count = wording.counted(self._others.total(), "file")
        return [f"Ignored {count} of other types: {wording.some(sorted(self._others), 20)}."]

    def _visible_files(self, folder: Path) -> Iterator[str]:
        """Walks each folder once, and linked ones last, so that a file keeps its plainest name."""

        def refuse(error: OSError) -> None:
            raise gpurun.InputError(f"{error.filename} can't be listed: {error.strerror}.")

        # A link to a folder above would bring in the other classes.
        seen = {*folder.resolve().parents, *(above.resolve() for above in folder.parents)}
        tops = [folder]
        for top in tops:
            for parent, folders, names in os.walk(top, onerror=refuse):
                place = Path(parent)
                real_place = place.resolve()
                if real_place in seen:
                    folders.clear()
                    continue
                seen.add(real_place)
                folders[:] = sorted(name for name in folders if not is_hidden(name))
                if self._follows_links:
                    tops += [place / name for name in folders if (place / name).is_symlink()]
                prefix = "".join(f"{part}/" for part in place.relative_to(folder).parts)
                for name in sorted(names):
                    if not is_hidden(name):
                        yield prefix + name


def _suffix(name: str) -> str:
    # Several times as fast as making a Path.
    return os.path.splitext(name)[1].lower()  # noqa: PTH122


def for_predict(path: Path, notes: list[str]) -> list[Path]:
    """Returns the file itself, or the images below a folder."""
    if not path.is_dir():
        files.require_file(path)
        return [path]
    finder = Finder(Reading())
    found = [path / name for name in finder.below(path)]
    if not found:
        raise gpurun.InputError(" ".join([f"{path} holds no images.", *finder.notes]))
    notes += finder.notes
    return found
