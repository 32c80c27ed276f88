"""Inside the draft's process: runs the script, drafts the experiment, and proves it."""

import copy
import io
import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gpurun.config.layers import Table
from gpurun.config.resolve import TO_WRITE, is_unwritten, left_to_write
from gpurun.contract.errors import InputError
from gpurun.contract.messages import Inbox
from gpurun.data.batches import split_batch
from gpurun.data.kinds.tensors import as_array
from gpurun.drafting import later_steps, losses, optimizers, proof, rows
from gpurun.drafting.draft import Draft, Unknown
from gpurun.drafting.names import Names, construction_options
from gpurun.drafting.repeated_code import RepeatedCode
from gpurun.drafting.watching import UPDATES, Call, Watcher
from gpurun.process.context import RunContext
from gpurun.process.explain import explain, explaining
from gpurun.runtime.randomness import Generators
from gpurun.studies.worker_context import worker_context
from gpurun.usercode import running
from gpurun.usercode.libraries import installed_name
from gpurun.usercode.live import LiveObjects
from gpurun.usercode.loader import Loader
from gpurun.usercode.rules import Rules, Stop

_ORDER = ("script_args", "model", "dataset", "preprocess", "train", "optimizer", "scheduler")
_MOST_EVALUATIONS = 100
_STEP_WANTED = "Name a function step(model, batch, update) that does what the script's loop does."
_ADVICE = {
    "model": "Name a function that returns it.",
    "scheduler": "Name a scheduler that gives the script's rates.",
    "train.objective": f"{losses.OBJECTIVE_WANTED} Also look for a missing zero_grad() there.",
}


def draft(script: Path, script_args: list[str]) -> Draft:
    """Returns the script's draft, in which all that is not proven is marked as left to write."""
    # As under `python script.py`. A spawned process would otherwise spawn its own children.
    multiprocessing.set_start_method(None, force=True)
    context = worker_context(runs_dir=Path())
    rules = Rules(script_args=script_args, lets_optimizers_step=True)
    loader = Loader(LiveObjects(), context.registry.packages, rules=rules)
    file = script.resolve()
    watcher = Watcher()
    with Inbox(), redirect_stdout(io.StringIO()):
        with explaining(InputError, str(script)):
            loader.start_afresh("cpu", seed=partial(Generators().seed, 0))
            with watcher.watching():
                stop = _run(loader, file)
            _check_updates(watcher, stop)
        assert watcher.stop
        plain_names = _plain_names(loader, file, watcher)
        names = Names(script.as_posix(), watcher.stop.variables, plain_names)
        drafter = _Drafter(watcher, names, [source.path for source in loader.project_files([file])])
        if script_args:
            drafter.document["script_args"] = script_args
        return drafter.draft(context)


def _run(loader: Loader, file: Path) -> Stop | None:
    """Runs the script. Returns where the guard stopped it, if the watcher did not."""
    try:
        return running.stop_of(loader.script(file))
    except SystemExit as error:
        if error.code:
            raise
        return None


def _check_updates(watcher: Watcher, stop: Stop | None) -> None:
    """Raises an error unless the script has updated a model's weights."""
    if not watcher.updates and stop:
        raise InputError(f"the loop at {stop.place} has no optimizer. Use one of torch.optim.")
    if not watcher.updates:
        raise InputError(
            "it never calls an optimizer's step(). Any arguments that it needs go after `--`."
        )
    if not watcher.stop:
        kind = type(watcher.updates[0].optimizer).__name__
        raise InputError(
            f"its optimizer, {kind}, holds none of the weights that got a gradient, so the script "
            "trains nothing. Make it from the model's parameters, after the model was last made."
        )


def _plain_names(loader: Loader, file: Path, watcher: Watcher) -> set[str]:
    """Returns the variables that need no `__main__.` before their names."""
    if loader.has_main_test(file):
        return set()
    top = watcher.loops.scopes[0]
    return {name for name in top.variables if not watcher.loops.binds_later(name)}


class _Drafter:
    """Fills in one setting after another. One that the steps do not show is marked."""

    def __init__(self, watcher: Watcher, names: Names, files: list[Path]) -> None:
        self.document: Table = {"train": {}}
        self._comments: list[str] = []
        self._watcher = watcher
        self._names = names
        self._code = RepeatedCode(watcher.loops, files)
        self._passes = watcher.passes
        self._rows: rows.Rows | None = None
        self._model_calls: list[Call] = []
        """The model's call in each pass. Empty unless the steps are plain ones."""

    def draft(self, context: RunContext) -> Draft:
        with self._marking("train.step_function"):
            self._model_calls = self._plain_calls()
        with self._marking("model"):
            self._set("model", self._model_table())
        with self._marking("dataset"):
            self._draft_data()
        with self._marking("train.epochs"):
            self._draft_length()
        if self._model_calls:
            self._draft_step()
        with self._marking("optimizer"):
            self._set("optimizer", optimizers.optimizer(self._watcher, self._names))
        with self._marking("scheduler"):
            batch_loop = self._rows.batch_loop if self._rows else None
            table = optimizers.scheduler(self._watcher, self._names, self._code, batch_loop)
            self._set("scheduler", table)
        is_proven = self._prove(context)
        return self._as_draft(is_proven)

    def _set(self, key: str, value: Any) -> None:
        table = self.document["train"] if key.startswith("train.") else self.document
        if value:
            table[key.removeprefix("train.")] = value

    @contextmanager
    def _marking(self, key: str) -> Iterator[None]:
        """Marks the key as left to write, if the block finds that the steps do not show it."""
        try:
            yield
        except Unknown as reason:
            self._set(key, f"{TO_WRITE}{reason}")

    def _as_draft(self, is_proven: bool) -> Draft:
        count = len(self._watcher.updates)
        seen = f"its first {count} updates were" if count > 1 else "its first update was"
        heading = f"Drafted from {self._names.script}, of which only {seen} seen."
        if is_proven:
            heading += " From the same start, gpurun's steps reach the same weights and rates."
        document = {key: self.document[key] for key in _ORDER if key in self.document}
        draft = Draft(document=document, comments=[heading, *self._comments])
        if draft.left_to_write:
            draft.comments.append(f'Nothing trains while a value begins with "{TO_WRITE.strip()}".')
        return draft

    # The model

    @property
    def _model(self) -> Any:
        """The script's model, where the steps are plain ones."""
        return self._model_calls[0].callee

    def _plain_calls(self) -> list[Call]:
        """Returns each pass's call of the model, unless the steps are not of one model and loss."""
        updates = self._watcher.updates
        if len({update.optimizer for update in updates}) > 1:
            raise Unknown(f"the script steps several optimizers. {_STEP_WANTED}")
        if len({len(update.passes) for update in updates}) > 1 or not updates[0].passes:
            raise Unknown(f"the script's updates differ in their backward passes. {_STEP_WANTED}")
        calls = [[call for call in each.calls if call.has_weights] for each in self._passes]
        if any(len(own) != 1 or own[0].callee is not calls[0][0].callee for own in calls):
            raise Unknown(f"a loss comes from more than one call of one module. {_STEP_WANTED}")
        return [own[0] for own in calls]

    def _model_table(self) -> Table:
        calls = (call for each in self._passes for call in each.calls if call.has_weights)
        modules = list({id(call.callee): call.callee for call in calls}.values())
        if len(modules) != 1:
            held = " and ".join(filter(None, map(self._names.variable_of, modules)))
            raise Unknown(f"name one module of yours that holds {held or 'all the weights'}.")
        (model,) = modules
        kind = type(model)
        variable = self._names.variable_of(kind)
        name = installed_name(kind) or (variable and f"{self._names.script}:{variable}")
        options = construction_options(self._watcher.constructions[id(model)])
        if name and options is not None and self._is_made_by(model, options):
            return {"name": name, **options}
        name = self._names.of(model)
        if not name:
            raise Unknown(f"no variable holds the {kind.__name__}. {_ADVICE['model']}")
        return {"name": name}

    def _is_made_by(self, model: nn.Module, options: Table) -> bool:
        """Whether its class gives the script's first weights, with none loaded or frozen since."""
        Generators().restore(self._watcher.constructions[id(model)].random_state)
        first = self._watcher.updates[0].weights_before
        with suppress(Exception):
            again = type(model)(**copy.deepcopy(options))
            return all(
                torch.equal(made, first[weight]) and made.requires_grad == weight.requires_grad
                for made, weight in zip(again.parameters(), model.parameters(), strict=True)
            )
        return False

    # The data and the length

    def _draft_data(self) -> None:
        loops = self._watcher.loops
        fetches = [each.fetch for each in self._passes if each.fetch]
        if fetches and (len(fetches) == len(self._passes) or not self._model_calls):
            self._rows = rows.from_loader(fetches, self._names, loops)
        elif self._model_calls:
            self._rows = rows.from_tensors(self._inputs_and_targets(), self._names, loops)
        else:
            raise Unknown("name a DataLoader, a Dataset, or the inputs and the targets.")
        self._set("dataset", self._rows.dataset)
        self.document["train"] |= self._rows.settings
        if self._model_calls:
            reshaping = rows.preprocessing(self._rows.batches[0], self._model_calls[0].args)
            self._set("preprocess", reshaping)
        if len(self._rows.dataset) == 1:
            self._comments.append(
                "At its first step, no variable held test rows in the form of the training rows. "
                "To score the model, name some in [dataset], or set train.validation."
            )

    def _inputs_and_targets(self) -> list[tuple[Any, Any]]:
        """Returns what the model and the loss got, in each pass where that is known."""
        pairs = []
        for each, model_call in zip(self._passes, self._model_calls, strict=True):
            call = losses.loss_call(each)
            if call:
                target = call.args[1]
            else:
                target = losses.written_out_target(each, model_call.result)
            pairs.append((next(iter(model_call.args), None), target))
        return pairs

    def _draft_length(self) -> None:
        """Takes the number of epochs from the one loop round the loop over the batches."""
        loops = self._watcher.loops
        wanted = "Give the number of passes over the rows, or train.steps in place of this."
        if not (self._rows and self._rows.is_loop_known and loops.running):
            raise Unknown(f"the script's loops do not show its length. {wanted}")
        batch_loop = self._rows.batch_loop
        early_exit = batch_loop and later_steps.early_exit(self._code, batch_loop)
        if early_exit:
            raise Unknown(f"an epoch may end early, at {early_exit}. {wanted}")
        outer = [loop for loop in loops.running if loop is not batch_loop and loop.length != 1]
        epochs = outer[0].length if outer else 1
        if len(outer) > 1 or not epochs:
            raise Unknown(f"the script's loops do not show its length. {wanted}")
        again = self._model_calls and later_steps.second_training(loops, self._model)
        if again:
            raise Unknown(f"the script trains for {epochs} epochs, and again at {again}. {wanted}")
        self.document["train"] = {"epochs": epochs} | self.document["train"]
        if epochs > _MOST_EVALUATIONS:
            self._set("train.evaluate_every_epochs", epochs // 10)
        early_exit = later_steps.early_exit(self._code, outer[0]) if outer else None
        if early_exit:
            self._comments.append(
                f"The script may stop early, at {early_exit}. See train.early_stop."
            )

    # The step

    def _draft_step(self) -> None:
        """Fills in the loss, and the keys of [train] that shape a step."""
        watcher = self._watcher
        call = self._model_calls[0]
        with self._marking("train.objective"):
            table = losses.find(self._passes[0], call, self._names, watcher.constructions)
            self._check_inputs()
            self._set("train.loss", table if len(table) > 1 else table["name"])
        accumulate = len(watcher.updates[0].passes)
        if accumulate > 1:
            self._set("train.accumulate", accumulate)
        with self._marking("train.clip_norm"):
            self._set("train.clip_norm", optimizers.clip_norm(watcher))
        if call.is_mixed:
            self._set("train.precision", "bf16")
        elif next(call.callee.parameters()).dtype == torch.float64:
            self._set("train.precision", "fp64")
        place = self._later_change()
        if place:
            text = f"later steps may differ from the first, because of {place}. {_STEP_WANTED}"
            self._set("train.step_function", TO_WRITE + text)

    def _later_change(self) -> str | None:
        """Returns a place in the loops that may make a later step differ from the first."""
        first = self._passes[0]
        settable: list[object] = []
        for call in first.calls:
            if isinstance(call.callee, nn.Module):
                settable += call.callee.modules()
        if first.fetch:
            settable.append(first.fetch.loader.dataset)
        attributes = {name for each in settable for name in getattr(each, "__dict__", ())}
        attributes.discard("training")
        attributes |= {"requires_grad", "data"}
        lasting = [self._model, self._watcher.updates[0].optimizer, *self._watcher.schedulers]
        place = later_steps.varying_input(self._code, lasting)
        return place or later_steps.change_by_hand(self._code, attributes)

    def _check_inputs(self) -> None:
        """Refuses a loop that changes a batch, or draws for it as a mixup does now and then."""
        for each, call in zip(self._passes, self._model_calls, strict=True):
            if not each.fetch:
                continue
            inputs, _ = split_batch(each.fetch.batch)
            given: Any = next(iter(call.args), None)
            are_tensors = isinstance(inputs, torch.Tensor) and isinstance(given, torch.Tensor)
            if are_tensors and not _have_same_bytes(inputs.to(given.dtype), given):
                raise Unknown(f"the loop changes a batch's inputs. {losses.OBJECTIVE_WANTED}")
            states = (each.fetch.random_state.values(), call.random_state.values())
            if not all(map(_have_same_bytes, *states)):
                raise Unknown(f"the loop draws numbers for a batch. {losses.OBJECTIVE_WANTED}")

    # The proof

    def _prove(self, context: RunContext) -> bool:
        """Takes the script's steps with the draft, and marks the setting where they differ."""
        document = self._to_prove()
        if not (document and self._rows):
            return False
        steps = proof.Steps(
            self._model, self._watcher.updates, self._model_calls, self._rows.batches
        )
        difference = _difference(document, steps, context)
        if not difference:
            return True
        for changes, comments in self._alternatives():
            if not _difference(document | changes, steps, context):
                self.document |= changes
                self._comments += comments
                return True
        if not is_unwritten(self.document.get(difference.key)):
            if difference.key == "train.objective":
                del self.document["train"]["loss"]
            self._set(difference.key, f"{TO_WRITE}{difference.text}. {_ADVICE[difference.key]}")
        return False

    def _alternatives(self) -> Iterator[tuple[Table, list[str]]]:
        """Yields other tables to try where the proof fails, each with what the draft then says."""
        model = self._model
        table = self.document["model"]
        # The class, or a global that it reads, may be there only when the file is a script.
        name = self._names.of(type(model))
        if name and table["name"] not in (name, self._names.of(model)):
            yield {"model": table | {"name": name}}, []
        # A competition's test rows have no targets.
        splits = dict(self.document["dataset"])
        if "test" in splits:
            comment = f"{splits.pop('test')} is left out, since its rows cannot be scored."
            yield {"dataset": splits}, [comment]

    def _to_prove(self) -> Table | None:
        """Returns the draft as far as its first steps need it, or None if that is not written."""
        document = copy.deepcopy(self.document)
        if is_unwritten(document.get("scheduler")):
            del document["scheduler"]
        if is_unwritten(document["train"]["epochs"]):
            document["train"]["epochs"] = UPDATES
        if left_to_write(document):
            return None
        return document


def _difference(
    document: Table, steps: proof.Steps, context: RunContext
) -> proof.Difference | None:
    try:
        return proof.compare(document, steps, context)
    except Exception as error:
        cause = str(explain(error)).removeprefix("experiment: ").splitlines()[0].rstrip(".")
        return proof.Difference("train.objective", f"gpurun cannot take the script's step: {cause}")


def _have_same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Compares two tensors whatever their shapes, so that a NaN equals itself."""
    return as_array(one).tobytes() == as_array(other).tobytes()
