"""Decides what kind of problem the data poses, and which loss suits it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, get_args

import torch
from torch import Tensor, nn

from gpurun.components.registry import Registry
from gpurun.config.experiment import Experiment
from gpurun.config.parts import Code, Part
from gpurun.contract.data import Data, DataInfo, Task
from gpurun.contract.errors import InputError
from gpurun.contract.messages import note
from gpurun.data.batches import TARGET_KEYS, all_tensors, is_object, split_batch, without_extras
from gpurun.data.kinds.no_rows import NoRows
from gpurun.data.kinds.split import Split
from gpurun.data.loading import LoadedData
from gpurun.model import own_loss
from gpurun.model.functions import ignored_label, models_objective, takes
from gpurun.model.losses import DEFAULT_LOSSES
from gpurun.setup import zero_one_targets
from gpurun.setup.setup import registered_loss
from gpurun.setup.stored import StoredRun

_FOR_LABELS = ("cross-entropy", "nll")
_FOR_NUMBERS = ("mse", "mae")
_MAX_INFERRED_CLASSES = 100_000
_SAMPLED_LABELS = 64
_MANY_CLASSES = 20
_FEW_ROWS_A_CLASS = 10
_TORCH_LOSSES = {
    "crossentropy": "cross-entropy",
    "nll": "nll",
    **dict.fromkeys(("bcewithlogits", "binarycrossentropywithlogits"), "bce-with-logits"),
    **dict.fromkeys(("mse", "l1", "smoothl1", "huber", "bce", "binarycrossentropy"), "mse"),
}


class Problem(NamedTuple):
    """What the data asks of a model, and the loss for that."""

    info: DataInfo
    loss: Part | None
    """None where an objective or a step function takes its place."""
    is_loss_open: bool
    """The loss followed from the task, since nothing named one."""
    is_count_sampled: bool = False
    """The classes were counted in a sample. The model's outputs must confirm that number."""
    is_one_hot: bool = False
    """The targets are. If the task is classification, they are read as the classes' numbers."""

    @property
    def one_hot_classes(self) -> int:
        """The number of classes if one-hot targets are read as their numbers, and otherwise 0."""
        is_renumbered = self.is_one_hot and self.info.task == "classification"
        return self.info.outputs if is_renumbered else 0


def decide_problem(
    experiment: Experiment,
    loaded: LoadedData,
    earlier: StoredRun | None,
    registry: Registry,
    has_integer_flags: bool = False,
) -> Problem:
    """Infers the task from the targets. The loss is the experiment's, or follows from the task.

    Rows of the integers 0 and 1 are a sequence of two classes, unless `has_integer_flags`.
    """
    data = loaded.data
    splits = loaded.splits
    width = 0
    if data.task in (None, "classification") and not experiment.has_old_rules:
        takes_flags = has_integer_flags or loss_kind(experiment.loss) == "bce-with-logits"
        width = zero_one_targets.count_labels(splits["train"], with_integers=takes_flags)
    if not width:
        return _problem_of(experiment, loaded, earlier, registry)

    is_one_hot = zero_one_targets.are_one_hot(splits, width)
    if is_one_hot and _takes_class_numbers(experiment, splits["train"], earlier):
        note("The targets are one-hot, so each row's class is the place of its 1.")
        data = replace(data, task="classification")
        splits = zero_one_targets.with_class_numbers(splits, width)
    elif data.task is None and (is_one_hot or loss_kind(experiment.loss) not in _FOR_LABELS):
        data = replace(data, task="multi-label")
    loaded = replace(loaded, data=data, splits=splits)
    problem = _problem_of(experiment, loaded, earlier, registry)
    if is_one_hot:
        # The last classes may have no row.
        info = replace(problem.info, outputs=width)
        return problem._replace(info=info, is_one_hot=True, is_count_sampled=False)
    return problem


def _takes_class_numbers(experiment: Experiment, train: Split, earlier: StoredRun | None) -> bool:
    """Whether nothing but gpurun's own losses for classes would see one-hot targets."""
    if experiment.objective or experiment.step_function:
        return False
    if experiment.loss:
        return experiment.loss.core_name in _FOR_LABELS
    batch = train.first(1)
    if isinstance(batch, Mapping) and "labels" in batch:
        # The model may turn out to make its own loss of them.
        return False
    if earlier and not experiment.trains:
        return earlier.setup.info.task == "classification"
    return experiment.model.component.loss in (None, *_FOR_LABELS)


def _problem_of(
    experiment: Experiment, loaded: LoadedData, earlier: StoredRun | None, registry: Registry
) -> Problem:
    """Describes the data under the experiment's loss, or else under the likeliest other."""
    if _has_objective(experiment):
        info = describe(loaded.data, loaded.splits, experiment.loss)
        return Problem(info, experiment.loss, is_loss_open=False)
    loss = experiment.loss
    if earlier and not loss and not experiment.trains:
        loss = _loss_of(earlier, registry)
    if experiment.model.component.loss and not loss:
        loss = Part.with_defaults(registry, "loss", experiment.model.component.loss)

    sample = _label_sample(experiment, loaded, loss)
    info = describe(loaded.data, sample or loaded.splits, loss)
    if earlier and not loss and _differ_only_in_outputs(info, earlier.setup.info):
        loss = _loss_of(earlier, registry)
        info = describe(loaded.data, loaded.splits, loss)
    if info.task == "other":
        _require_target(loaded.splits["train"])
    return Problem(
        info=info,
        loss=loss or Part.with_defaults(registry, "loss", DEFAULT_LOSSES[info.task]),
        is_loss_open=loss is None,
        is_count_sampled=sample is not None,
    )


def _has_objective(experiment: Experiment) -> bool:
    """Whether something else than a loss scores the model, or nothing does."""
    is_models_own = models_objective(experiment) or _is_own(experiment.loss)
    return bool(experiment.objective or is_models_own or not experiment.is_scored)


def _is_own(loss: Part | None) -> bool:
    return loss is not None and loss.core_name == own_loss.NAME


def _differ_only_in_outputs(info: DataInfo, other: DataInfo) -> bool:
    """Whether both have two classes, for which one has a single output and one has two."""
    tasks = {info.task, other.task}
    return tasks == {"binary", "classification"} and info.outputs + other.outputs == 3


def _loss_of(earlier: StoredRun, registry: Registry) -> Part:
    """Returns an earlier run's loss. Another run's code is never run, so that has a stand-in."""
    setup = earlier.setup
    table = earlier.record.experiment.get("train", {}).get("loss") or setup.loss or {}
    if table.get("name") in (*DEFAULT_LOSSES.values(), "nll", "mae", own_loss.NAME):
        return registered_loss(table, registry)
    if setup.own_scoring:
        raise InputError(
            f"no built-in loss can stand in for {earlier.record.id}'s own. Name that in [train], "
            "with epochs = 0 to only score.",
            key="start_from",
        )
    name = DEFAULT_LOSSES[setup.decoder.task]
    if setup.decoder.task == "binary" and setup.decoder.gives_probabilities:
        name = "mse"
    stand_in: dict[str, object] = {"name": name}
    if name == "cross-entropy" and setup.padding is not None:
        stand_in["ignore_index"] = setup.padding
    elif name == "cross-entropy":
        stand_in["ignore_index"] = table.get("ignore_index", -100)
    note(f"The loss is {name}, which may not be what {earlier.record.id} was trained with.")
    return registered_loss(stand_in, registry)


def _require_target(split: Split) -> None:
    _, target = split_batch(split.first(1))
    if target is None:
        raise InputError(
            "its rows have no target. Give (input, target) pairs, or dicts or objects with one "
            f"of {', '.join(TARGET_KEYS)}; or name a train.objective.",
            key="dataset",
        )


def loss_kind(loss: Part | None) -> str | None:
    """Names the built-in loss that reads outputs and targets as this one does, if that is known."""
    if not loss:
        return None
    code = loss.code
    if not (code and isinstance(code.place, str)):
        return loss.core_name
    if not code.place.startswith("torch"):
        return None
    name = code.attribute.rpartition(".")[2]
    return _TORCH_LOSSES.get(name.lower().replace("_", "").removesuffix("loss"))


def describe(data: Data, splits: Mapping[str, Split], loss: Part | None) -> DataInfo:
    """Finds the shapes, the task and the number of outputs. A named loss decides what is open."""
    if _is_own(loss):
        loss = None
    batch = splits["train"].first(2)
    inputs, target = split_batch(batch)
    tensors = all_tensors(without_extras(inputs))
    if not (tensors or is_object(inputs) or isinstance(splits["train"], NoRows)):
        raise InputError(
            "its rows hold no input tensor. A batch is a tensor, a tuple or a dict of them, a "
            "dataclass, or an object with `.to(device)`.",
            key="dataset",
        )
    if data.task not in (None, *get_args(Task)):
        problem = f"the task {data.task!r} is none of {', '.join(get_args(Task))}"
        raise InputError(problem, key="dataset")
    classes = None if data.classes is None else tuple(map(str, data.classes))
    task: Task = "other"
    target_shape: tuple[int, ...] = ()
    outputs = 1
    if isinstance(target, Tensor):
        target_shape = tuple(target.shape[1:])
        if is_object(batch):
            target_shape = _shape_of_a_rows_target(splits["train"], target)
        task, outputs = _task_and_outputs(data, splits, target, loss)
        _check_loss_suits(loss, task, outputs)
    return DataInfo(
        input_shape=tuple(tensors[0].shape[1:]) if tensors else (),
        target_shape=target_shape,
        outputs=outputs,
        classes=classes,
        extra=dict(data.extra),
        task=task,
    )


def _shape_of_a_rows_target(train: Split, two_rows: Tensor) -> tuple[int, ...]:
    """Returns the first row's. An object may join its rows end to end, as a graph's nodes."""
    if not train.has_row_numbers or len(two_rows) == min(2, len(train)):
        return tuple(two_rows.shape[1:])
    return tuple(split_batch(train.first(1))[1].shape)


def _task_and_outputs(
    data: Data, splits: Mapping[str, Split], target: Tensor, loss: Part | None
) -> tuple[Task, int]:
    kind = loss_kind(loss)
    named_classes = 0 if data.classes is None else len(data.classes)
    task = data.task or _infer_task(splits["train"], target, bool(named_classes), kind)
    if task == "binary" and kind in _FOR_LABELS:
        return "classification", 2
    if task != "classification":
        return task, target[0].numel()
    classes = named_classes or _count_classes(splits, ignored_label(loss))
    if classes == 2 and kind in (*_FOR_NUMBERS, "bce-with-logits"):
        return "binary", target[0].numel()
    return "classification", classes


def _infer_task(train: Split, target: Tensor, has_classes: bool, loss: str | None) -> Task:
    is_integer = zero_one_targets.is_integer(target)
    wants_labels = loss in _FOR_LABELS
    if is_integer and (has_classes or wants_labels or loss is None):
        return "classification"
    if wants_labels:
        return "classification" if _are_whole(train.targets) else "regression"
    if loss == "bce-with-logits":
        return "binary"
    if zero_one_targets.are_0_or_1(target):
        return "binary" if zero_one_targets.are_0_or_1(train.targets) else "regression"
    if has_classes and _are_whole(train.targets):
        return "classification"
    return "regression"


def _are_whole(values: Tensor) -> bool:
    return values.squeeze().ndim <= 1 and bool((values == values.long()).all())


def _count_classes(splits: Mapping[str, Split], ignored: int | None) -> int:
    labels = torch.cat([split.targets.flatten().long() for split in splits.values()])
    if ignored:
        labels = torch.where(labels == ignored, 0, labels)
    highest = int(labels.max())
    if highest >= _MAX_INFERRED_CLASSES:
        raise InputError(
            f"its whole-number targets reach {highest}, too high for class labels. "
            'If they are amounts, set train.loss = "mse".',
            key="dataset",
        )
    return max(2, highest + 1)


def _check_loss_suits(loss: Part | None, task: Task, outputs: int) -> None:
    if not (loss and loss.core_name):
        return
    has_labels = task == "classification"
    if has_labels == (loss.core_name in _FOR_LABELS):
        return
    targets = f"labels of {outputs} classes" if has_labels else "numbers"
    better = "cross-entropy" if has_labels else "mse"
    raise InputError(
        f"{loss.core_name} does not suit the targets, which are {targets}: the model's output "
        f'and the target would not match in shape. Set train.loss = "{better}".',
        key="train.loss",
    )


def _label_sample(
    experiment: Experiment, loaded: LoadedData, loss: Part | None
) -> dict[str, Split] | None:
    """Returns the splits with only a few training rows, where those may do to count the classes.

    That spares a slow Dataset a pass. A higher label is then an error, which each batch's check
    finds. It needs data that is sure to have classes, and a run that does not use their number.
    """
    train = loaded.splits["train"]
    if train.has_targets_at_hand or len(train) < 4 * _SAMPLED_LABELS:
        return None
    if loaded.data.classes is not None or loaded.data.task not in (None, "classification"):
        return None
    if not all(split.has_row_numbers for split in loaded.splits.values()):
        return None
    if loss_kind(loss) not in (None, *_FOR_LABELS) or _needs_all_labels(experiment, loss):
        return None
    _, target = split_batch(train.first(1))
    if not (isinstance(target, Tensor) and zero_one_targets.is_integer(target)):
        return None
    # With the last row, since rows are often sorted by class.
    shares = torch.linspace(0, 1, _SAMPLED_LABELS, dtype=torch.float64)
    return {**loaded.splits, "train": train.subset((shares * (len(train) - 1)).long())}


def _needs_all_labels(experiment: Experiment, loss: Part | None) -> bool:
    """Whether the labels or their number are used before the model has shown its outputs."""
    if experiment.train.holds_out or experiment.sampler:
        return True
    if experiment.step_function or experiment.start_from:
        return True
    if _takes_data(experiment.model.code):
        return True
    if loss and loss.core_name:
        return bool(loss.arguments.get("class_weights"))
    return loss is not None and _takes_data(loss.code)


def _takes_data(code: Code | None) -> bool:
    """Whether a part may be told of the data. One that is not the user's code always is."""
    if code is None:
        return True
    found = code.load()
    return not isinstance(found, nn.Module) and takes("data", found, positional=0)


def comment_on_class_count(experiment: Experiment, loaded: LoadedData, problem: Problem) -> None:
    """Says so where the number of classes was inferred, and may be wrong."""
    info = problem.info
    if info.task != "classification" or info.classes or _has_objective(experiment):
        return
    train = loaded.splits["train"]
    if train.part_with_known_targets:
        note(
            f"The data is taken to have {info.outputs:,} classes, though only "
            f"{train.part_with_known_targets} were read. If it has more, list them in a "
            "gpurun.Data's `classes`."
        )
        return
    rows = train.length or len(train)
    is_guessed = problem.is_loss_open and not (loaded.data.task or info.target_shape)
    if is_guessed and info.outputs > max(_MANY_CLASSES, rows / _FEW_ROWS_A_CLASS):
        note(
            f"The whole-number targets are taken for {info.outputs:,} classes, in only {rows:,} "
            'rows. If they are amounts, set train.loss = "mse".'
        )
