"""Arrays saved with numpy.savez, as a data set."""

import re
from collections.abc import Mapping

import numpy as np
from numpy.lib.npyio import NpzFile

import gpurun
from gpurun_builtin.common import files, wording
from gpurun_builtin.datasets import arrays
from gpurun_builtin.datasets.options import NpzOptions

MAX_BYTES = 8 * files.GIB
_SPLIT_WORDS = {"train": "(train|training)?", "validation": "val|valid|validation", "test": "test"}
_ROLE_WORDS = {"inputs": "x|inputs?|images?|features|data", "targets": "y|targets?|labels?"}


def build(options: NpzOptions, context: gpurun.Context) -> gpurun.Data:
    """Builds the data set from the arrays that the options name, or that have the usual names."""
    path = options.path
    files.require_file(path)
    try:
        # np.load would take any other file for a pickle, and advise allowing those.
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            splits = _load_splits(archive, options)
    except gpurun.Error:
        raise
    except Exception as error:  # zipfile, zlib and NumPy's header parser share no base class.
        raise gpurun.InputError(
            f"{path} is not a readable .npz file ({error}). "
            "Save arrays of numbers or strings with numpy.savez."
        ) from error
    return arrays.to_data(splits, options, context)


def _load_splits(
    archive: NpzFile, options: NpzOptions
) -> dict[str, tuple[arrays.Named, arrays.Named]]:
    def load(name: str) -> arrays.Named:
        return arrays.Named(f"{name!r} in {options.path}", np.asarray(archive[name]))

    chosen = _choose_arrays(archive.files, options)
    size = _unpacked_bytes(archive, chosen)
    if size > MAX_BYTES:
        raise gpurun.InputError(
            f"{options.path} unpacks to {size:,} bytes. The limit is {MAX_BYTES:,}."
        )
    return {split: (load(inputs), load(targets)) for split, (inputs, targets) in chosen.items()}


def _unpacked_bytes(archive: NpzFile, chosen: Mapping[str, tuple[str, str]]) -> int:
    assert archive.zip
    sizes = {
        member.filename.removesuffix(".npy"): member.file_size for member in archive.zip.infolist()
    }
    return sum(sizes[inputs] + sizes[targets] for inputs, targets in chosen.values())


def _choose_arrays(names: list[str], options: NpzOptions) -> dict[str, tuple[str, str]]:
    """Returns the names of each split's inputs and targets."""
    required_splits = ["train"]
    if options.test_inputs or options.test_targets:
        required_splits.append("test")
    chosen = {}
    for split in _SPLIT_WORDS:
        inputs = _find_array(names, options, split=split, role="inputs")
        targets = _find_array(names, options, split=split, role="targets")
        if inputs and targets:
            chosen[split] = (inputs, targets)
        elif split in required_splits:
            role = "targets" if inputs else "inputs"
            listed = wording.some(names, 20) or "no arrays"
            raise gpurun.InputError(
                f"{options.path}: set dataset.{split}_{role} to the array that holds the {role}. "
                f"The file has: {listed}."
            )
    return chosen


def _find_array(names: list[str], options: NpzOptions, *, split: str, role: str) -> str | None:
    """Returns the name of the array that holds a split's inputs or targets, if there is one."""
    option = f"{split}_{role}"
    requested: str | None = getattr(options, option, None)
    if requested:
        if requested not in names:
            raise gpurun.InputError(
                f"{options.path} has no array {requested!r}. {gpurun.suggest(requested, names)}",
                key=f"dataset.{option}",
            )
        return requested

    split_words = _SPLIT_WORDS[split]
    role_words = _ROLE_WORDS[role]
    pattern = f"({role_words})_?({split_words})|({split_words})_?({role_words})"
    found = [name for name in names if re.fullmatch(pattern, name.lower())]
    if len(found) > 1:
        advice = f"Set dataset.{option}"
        if split == "validation":  # It has no such option.
            advice = "Rename one"
        raise gpurun.InputError(
            f"{options.path}: each of {wording.some(found)} could be the {split} {role}. {advice}."
        )
    return next(iter(found), None)
