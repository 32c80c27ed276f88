"""Arrays saved with numpy.savez."""

import re

import numpy as np

import gpurun
from gpurun_builtin.common import files, wording
from gpurun_builtin.datasets import arrays
from gpurun_builtin.datasets.options import NpzOptions

MAX_BYTES = 8 * files.GIB
_SPLIT_WORDS = {"train": "(train|training)?", "validation": "val|valid|validation", "test": "test"}
_ROLE_WORDS = {"inputs": "x|inputs?|images?|features|data", "targets": "y|targets?|labels?"}


def build(options: NpzOptions, context: gpurun.Context) -> gpurun.Data:
    path = options.path
    files.require_file(path)
    try:
        # np.load would take any other file for a pickle, and advise allowing those.
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            assert archive.zip
            chosen = _choose(archive.files, options)
            sizes = {i.filename.removesuffix(".npy"): i.file_size for i in archive.zip.infolist()}
            size = sum(sizes[key] for keys in chosen.values() for key in keys)
            if size > MAX_BYTES:
                raise gpurun.InputError(
                    f"{path} unpacks to {size:,} bytes. The limit is {MAX_BYTES:,}."
                )

            def load(key: str) -> arrays.Named:
                return f"{key!r} in {path}", np.asarray(archive[key])

            splits = {split: (load(x), load(y)) for split, (x, y) in chosen.items()}
    except gpurun.Error:
        raise
    except Exception as error:  # zipfile, zlib and NumPy's header parser share no base class.
        raise gpurun.InputError(
            f"{path} is not a readable .npz file ({error}). "
            "Save arrays of numbers or strings with numpy.savez."
        ) from error
    return arrays.to_data(splits, options, context)


def _choose(keys: list[str], options: NpzOptions) -> dict[str, tuple[str, str]]:
    """The keys of each split's inputs and targets."""
    chosen = {}
    for split in _SPLIT_WORDS:
        inputs, targets = (_find(keys, split, role, options) for role in _ROLE_WORDS)
        if inputs and targets:
            chosen[split] = (inputs, targets)
        elif split == "train" or (
            split == "test" and (options.test_inputs or options.test_targets)
        ):
            role = "targets" if inputs else "inputs"
            raise gpurun.InputError(
                f"{options.path}: set dataset.{split}_{role} to the array that holds the {role}. "
                f"The file has: {wording.some(keys, 20) or 'no arrays'}."
            )
    return chosen


def _find(keys: list[str], split: str, role: str, options: NpzOptions) -> str | None:
    named: str | None = getattr(options, f"{split}_{role}", None)
    if named and named not in keys:
        raise gpurun.InputError(
            f"dataset.{split}_{role}: {options.path} has no array {named!r}. "
            f"{gpurun.suggest(named, keys)}"
        )
    split_words, role_words = _SPLIT_WORDS[split], _ROLE_WORDS[role]
    pattern = f"({role_words})_?({split_words})|({split_words})_?({role_words})"
    found = [named] if named else [key for key in keys if re.fullmatch(pattern, key.lower())]
    if len(found) > 1:
        way_out = "Rename one" if split == "validation" else f"Set dataset.{split}_{role}"
        raise gpurun.InputError(
            f"{options.path}: each of {wording.some(found)} could be the {split} {role}. {way_out}."
        )
    return found[0] if found else None
