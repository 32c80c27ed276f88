"""Loads a part of a checkpoint, or says what to fetch."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from transformers import AutoTokenizer
from transformers.utils import logging

import gpurun


def load(
    auto_class: Any, checkpoint: str | Path, *, key: str, offline: bool, **arguments: Any
) -> Any:
    """Loads a configuration, tokenizer or model from a folder, the cache or the hub.

    Errors start with `key`: the option that names the checkpoint, or words that stand in for it.
    """
    is_folder = isinstance(checkpoint, Path)
    if is_folder and not Path(checkpoint).is_dir():
        raise gpurun.InputError(f"there is no folder {checkpoint}.", key=key)
    local_only = is_folder or offline
    if not local_only:
        # The cache first: with no network, asking the hub for news takes over a minute.
        with suppress(Exception):
            return _from_pretrained(auto_class, checkpoint, arguments, offline=True)
    try:
        return _from_pretrained(auto_class, checkpoint, arguments, offline=local_only)
    except MemoryError:
        raise
    except Exception as error:  # Each tokenizer and format of weights has its own kinds.
        raise _explain(error, checkpoint, key=key, offline=offline) from error


def _explain(error: Exception, checkpoint: str | Path, *, key: str, offline: bool) -> gpurun.Error:
    """Turns a failure to load into an error that says what to do."""
    first_line = str(error).strip().partition("\n")[0]
    cause = first_line[:300]
    if isinstance(checkpoint, Path) or not isinstance(error, OSError):
        return gpurun.InputError(f"{checkpoint} cannot be loaded: {cause}", key=key)

    folder = "./" + checkpoint.rpartition("/")[2]
    advice = (
        'Check the name: that of a folder starts with "./". Or, where there is a network, run '
        f"`hf download {checkpoint} --local-dir {folder}`, bring that folder, and write "
        f'checkpoint = "{folder}".'
    )
    if offline:
        return gpurun.InputError(
            f"the Hugging Face cache has no usable {checkpoint}, and GPURUN_OFFLINE forbids the "
            f"download. {advice}",
            key=key,
        )
    return gpurun.RunError(f"{checkpoint} could not be downloaded: {cause}\n{advice}", key=key)


def untrained(auto_class: Any, config: Any, **arguments: Any) -> Any:
    """Builds a model from its configuration alone, with the hub out of its layers' reach."""
    with _library_settings(offline=True):
        return auto_class.from_config(config, **arguments)


def _from_pretrained(
    auto_class: Any, checkpoint: str | Path, arguments: dict[str, Any], *, offline: bool
) -> Any:
    with _library_settings(offline=offline):
        loaded = auto_class.from_pretrained(
            str(checkpoint), local_files_only=offline, trust_remote_code=False, **arguments
        )
    # Given only a config.json, transformers makes a tokenizer that knows no word.
    if auto_class is AutoTokenizer and len(loaded) <= len(loaded.all_special_tokens) + 1:
        raise FileNotFoundError("it has no tokenizer's files.")
    return loaded


@contextmanager
def _library_settings(*, offline: bool) -> Iterator[None]:
    """Quietens transformers within the block, and keeps it from the hub if `offline`."""
    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    was_offline = constants.HF_HUB_OFFLINE

    # It would warn of the new head, which is expected. model.py checks the other weights.
    logging.set_verbosity_error()
    if offline or not sys.stderr.isatty():
        logging.disable_progress_bar()
    # local_files_only alone leaves some requests.
    constants.HF_HUB_OFFLINE = was_offline or offline
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
