"""`predict`, `load` and a .pt2 file give the scores of the run's own evaluation."""

import itertools
import random
from typing import NamedTuple

import pytest
import torch

import gpurun
import toy_outputs
import toys
from support import cli_json, experiment, own, run, toy

# A loss, how the model ends, and for a yes or no where the yes begins.
AMONG_CLASSES = [
    ("cross-entropy", "none", None),
    ("cross-entropy", "attribute", None),
    ("nll", "log_softmax", None),
    ("torch.nn:CrossEntropyLoss", "none", None),
    (own("of_logits"), "dict", None),
    (own("of_probabilities"), "softmax", None),
]
YES_OR_NO = [
    ("bce-with-logits", "none", 0),
    ("mse", "none", 0.5),
    (own("mse"), "none", 0.5),
    (own("bce"), "clamped sigmoid", 0.5),
    (own("hinge"), "none", 0),
]
AMOUNTS = [("mse", "none", None), ("mae", "attribute", None), (own("mse"), "none", None)]
TOKENS = [("cross-entropy", None, None), (own("flat_cross_entropy"), None, None)]
LOSSES = {
    "classes": AMONG_CLASSES,
    "table of classes": AMONG_CLASSES,
    "yes or no": YES_OR_NO,
    "several labels": YES_OR_NO,
    "amounts": AMOUNTS,
    "table of amounts": AMOUNTS,
    "tokens": TOKENS,
}


class Job(NamedTuple):
    dataset: dict
    outputs: int
    inputs: torch.Tensor
    targets: torch.Tensor
    """Of the test rows; a class as its number among `names`."""
    names: list | None = None


def table(folder, of_classes, is_later):
    """The later file has its columns in another order, another range, and a class less."""
    draws = torch.Generator().manual_seed(int(is_later))
    inputs = (torch.rand(90, 4, generator=draws) * 50 + 30 * is_later).round()
    amounts = inputs[:, 0] * 3 - inputs[:, 1] + 500.5
    labels = (inputs[:, 0] // 20).clamp(max=2).long()
    names, order = ["low", "mid", "top"], slice(None, None, -1 if is_later else 1)
    shown = [names[at] for at in labels] if of_classes else amounts.tolist()
    rows = [[*row, target] for row, target in zip(inputs.tolist(), shown, strict=True)]
    paths = {key: folder / f"{key}-{is_later}.csv" for key in ("path", "test_path")}
    for path, part in zip(paths.values(), (rows[:60], rows[60:]), strict=True):
        path.write_text("\n".join(",".join(map(str, row[order])) for row in ["abcdy", *part]))
    dataset = {"name": "csv", "target": "y", **{key: str(path) for key, path in paths.items()}}
    if of_classes:
        return Job(dataset, 3, inputs[60:], labels[60:], names)
    return Job(dataset, 1, inputs[60:], amounts[60:, None])


def job(task, folder, is_later):
    if task.startswith("table"):
        return table(folder, task.endswith("classes"), is_later)
    if task == "tokens":
        return Job(own("tokens"), 7, *toy_outputs.tokens().test, toy_outputs.LETTERS)
    if task == "classes":
        data = toys.blobs(seed=5 * is_later)
        return Job(toy("blobs", seed=5 * is_later), 3, *data.test, data.classes)
    options = {"rows": 50 + 9 * is_later, "outputs": 1 if task == "yes or no" else 2}
    options["binary"] = task != "amounts"
    return Job(toy("numbers", **options), options["outputs"], *toys.numbers(**options)[1])


def predicted(result, wanted):
    values = [f"--values={','.join(map(str, row))}" for row in wanted.inputs.tolist()]
    given = [wanted.dataset["test_path"]] if "test_path" in wanted.dataset else values
    answers = [row["prediction"] for row in cli_json("predict", result.path, *given)]
    if wanted.names:
        rows = (row if isinstance(row, list) else [row] for row in answers)
        answers = [[wanted.names.index(name) for name in row] for row in rows]
    return torch.tensor(answers).view(wanted.targets.shape)


def decoded(output, wanted, cut):
    output = output["logits"] if isinstance(output, dict) else getattr(output, "logits", output)
    return output.argmax(-1) if wanted.names else output if cut is None else output > cut


def cases():
    """Every task with each of its losses, which take the ways to start in turn."""
    starts = itertools.cycle(["afresh", "from a run", "from a run, only to score"])
    return [(task, *loss, next(starts)) for task, losses in LOSSES.items() for loss in losses]


@pytest.mark.parametrize(("task", "loss", "ending", "cut", "start"), cases())
def test_every_way_to_use_a_run_agrees_with_its_evaluation(here, task, loss, ending, cut, start):
    draw, wanted = random.Random(f"{task} {ending} {start}"), job(task, here, is_later=False)
    document = experiment(
        seed=draw.randrange(100),
        model=own("Head", outputs=wanted.outputs, ending=ending) if ending else own("Tagger"),
        dataset=wanted.dataset,
        optimizer={"lr": draw.uniform(0.02, 0.1)},
        train={"epochs": draw.randint(2, 5), "batch_size": draw.randint(5, 40), "loss": loss},
    )
    result = run(document, **{"preprocess.normalize": bool(ending) and draw.random() < 0.7})
    if start != "afresh":
        wanted = job(task, here, is_later=True)
        document |= {"dataset": wanted.dataset, "start_from": result.id}
        result = run(document | ({"train": None, "optimizer": None} if "score" in start else {}))
    cli_json("export", result.id, "-o", "model.pt2")
    models = gpurun.load(result), torch.export.load("model.pt2").module()
    answers = [decoded(each(wanted.inputs), wanted, cut) for each in models]
    for found in (predicted(result, wanted), *answers):
        if task.endswith("amounts"):
            squares = (found - wanted.targets).square()
            by_column = squares if squares.ndim == 2 else squares.flatten()
            error = by_column.mean(0).sqrt().mean().item()
            assert error == pytest.approx(result.metrics["test_rmse"], rel=1e-3)
        else:
            is_right = found == wanted.targets
            if task == "several labels":
                is_right = is_right.all(1)
            share = is_right.float().mean().item()
            assert share == pytest.approx(result.metrics["test_accuracy"])
