"""table-net beside mlp and scikit-learn's boosted trees, each with its defaults.

DATA holds tables/, with the files that TABLES names.
"""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean, geometric_mean

import click
import numpy as np
import pandas as pd
import tomli_w
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss
from tabulate import tabulate
from threadpoolctl import threadpool_limits

import gpurun
from gpurun_builtin.tables.build import build
from gpurun_builtin.tables.options import TableOptions
from timing import GPURUN, timed

# Each file's target, and the columns that give it away.
TABLES = {
    "bank": ["Subscribed"],
    "bike-day": ["cnt", "casual", "registered"],
    "california": ["median_house_value"],
    "credit": ["default"],
    "house-train": ["SalePrice"],
    "insurance": ["charges"],
    "kaggle-titanic-train": ["Survived"],
    "mpg": ["mpg"],
    "planets": ["method"],
    "taxis": ["fare", "total"],
    "telco": ["Churn"],
    "wine-red": ["Quality"],
    "wine-white": ["Quality"],
}
TIMED = ["wine-white", "telco", "taxis"]


def options(folder, name):
    target, *ignored = TABLES[name]
    return {"path": str(folder / f"{name}.csv"), "target": target, "ignore": ignored}


def experiment(model, dataset):
    return {"model": model, "dataset": {"name": "table", **dataset}, "train": {}}


def as_pandas_reads(path, features):
    """The columns that gpurun uses, with categories left to the trees' own way."""
    frame, columns = pd.read_csv(path, na_values=[" "]), {}
    for feature in features:
        column = frame[name := feature["name"]]
        if "date" in feature:
            date = pd.to_datetime(column).dt
            columns[name] = date.floor("s").astype("int64")
            for part in ("month", "day", "day_of_week", "hour"):
                columns[f"{name} {part}"] = getattr(date, part)
        elif feature["categories"] == []:
            columns[name] = column.isna()
        else:
            columns[name] = column.astype("category") if feature["categories"] else column
    return pd.DataFrame(columns)


def trees_scores(data, train, test, seed):
    """The error, and for classes the log loss."""
    trained, true = (split[1].flatten().numpy() for split in (data.train, data.test))
    if not data.classes:
        predicted = (
            HistGradientBoostingRegressor(random_state=seed).fit(train, trained).predict(test)
        )
        return np.sqrt(((predicted - true) ** 2).mean()), None
    trees = HistGradientBoostingClassifier(random_state=seed).fit(train, trained)
    wrong = (trees.predict(test) != true).mean()
    return wrong, log_loss(true, trees.predict_proba(test), labels=trees.classes_)


def scores(dataset, seed, models):
    """Each model's RMSE or share wrong, and its log loss, on the test rows of this seed."""
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        for model in models:
            changes = {"seed": seed, "device.name": "cpu", "device.threads": 1}
            done = gpurun.run(experiment(model, dataset), changes, runs_dir=scratch, quiet=True)
            metrics = done.metrics
            if "test_rmse" in metrics:
                found[model] = metrics["test_rmse"], None
            else:
                found[model] = 1 - metrics["test_accuracy"], metrics["test_loss"]
        data = build(TableOptions(**dataset), gpurun.Context(seed=seed, data_dir=Path(scratch)))
    frame = as_pandas_reads(dataset["path"], data.state["features"])
    rows = (frame.iloc[np.array(data.lines[split]) - 2] for split in ("train", "test"))
    with threadpool_limits(1):
        found["trees"] = trees_scores(data, *rows, seed)
    return found


def compare(folder, names, seeds, models, jobs):
    cases = list(product(names, seeds))
    with ProcessPoolExecutor(jobs) as pool:
        work = [pool.submit(scores, options(folder, name), seed, models) for name, seed in cases]
        done = dict(zip(cases, (each.result() for each in work), strict=True))
    rows = []
    for name in names:
        row = [name]
        for kind in (0, 1):
            if done[name, seeds[0]]["trees"][kind] is None:
                row += [None] * (1 + len(models))
                continue
            trees = fmean(done[name, seed]["trees"][kind] for seed in seeds)
            ours = [fmean(done[name, seed][model][kind] for seed in seeds) for model in models]
            row += [trees, *(each / trees for each in ours)]
        rows.append(row)
    ratios = [f"{model} / trees" for model in models]
    headers = ["", "trees' error", *ratios, "trees' log loss", *ratios]
    overall = ["geometric mean"]
    for header, column in list(zip(headers, zip(*rows, strict=True), strict=True))[1:]:
        values = [value for value in column if value is not None]
        overall.append(geometric_mean(values) if values and header in ratios else None)
    formats = [".3f" if header in ratios else ".4g" for header in headers]
    print(tabulate([*rows, overall], headers, floatfmt=formats))


def time_a_wide_table():
    """500 rows of 10,000 columns, of which 200 tell a little of the class."""
    draw = np.random.default_rng(0)
    classes = draw.integers(2, size=500)
    values = draw.normal(size=(500, 10_000))
    values[:, :200] += 0.4 * classes[:, None]
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch, "wide.csv")
        pd.DataFrame(values.round(3)).add_prefix("x").assign(y=classes).to_csv(table, index=False)
        file = Path(scratch, "wide.toml")
        file.write_text(tomli_w.dumps(experiment("table-net", {"path": str(table), "target": "y"})))
        run = timed([*GPURUN, "exp", file, "--json", "--device", "cpu"])
    accuracy = run.result["metrics"]["test_accuracy"]
    print(
        f"500 x 10,000: {run.seconds:.0f} s, {run.peak_bytes / 1e9:.2f} GB, accuracy {accuracy:.2f}"
    )


def time_whole_runs(folder):
    rows = []
    for name in TIMED:
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, f"{name}.toml")
            file.write_text(tomli_w.dumps(experiment("table-net", options(folder, name))))
            run = timed([*GPURUN, "exp", file, "--json", "--device", "cpu"])
        rows.append([name, run.result["data"]["rows"]["train"], run.seconds])
    print(tabulate(rows, ["table-net", "training rows", "seconds"], floatfmt=".1f"))


@click.command(help=__doc__)
@click.argument("data", envvar="GPURUN_TEST_DATA", type=click.Path(exists=True, path_type=Path))
@click.option("--table", "names", multiple=True, default=list(TABLES))
@click.option("--jobs", default=2, help="Runs at once, on one thread each. Those are not timed.")
@click.option("--seed", "seeds", multiple=True, default=[0, 1, 2], type=int)
@click.option("--model", "models", multiple=True, default=["table-net", "mlp"])
@click.option("--timed/--untimed", "is_timed", default=True, help="Also time whole runs.")
def main(data, names, jobs, seeds, models, is_timed):
    compare(data.absolute() / "tables", names, seeds, models, jobs)
    if is_timed:
        time_whole_runs(data.absolute() / "tables")
        time_a_wide_table()


if __name__ == "__main__":
    main()
