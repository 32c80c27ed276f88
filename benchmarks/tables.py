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
SEEDS = range(3)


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


def trees_error(data, train, test, seed):
    kind = HistGradientBoostingClassifier if data.classes else HistGradientBoostingRegressor
    trained, true = (split[1].flatten().numpy() for split in (data.train, data.test))
    predicted = kind(random_state=seed).fit(train, trained).predict(test)
    return (predicted != true).mean() if data.classes else np.sqrt(((predicted - true) ** 2).mean())


def errors(dataset, seed):
    """RMSE, or the share wrong, on the test rows that this seed sets aside."""
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        for model in ("table-net", "mlp"):
            changes = {"seed": seed, "device.name": "cpu", "device.threads": 1}
            done = gpurun.run(experiment(model, dataset), changes, runs_dir=scratch, quiet=True)
            found[model] = done.metrics.get("test_rmse") or 1 - done.metrics["test_accuracy"]
        data = build(TableOptions(**dataset), gpurun.Context(seed=seed, data_dir=Path(scratch)))
    frame = as_pandas_reads(dataset["path"], data.state["features"])
    rows = (frame.iloc[np.array(data.lines[split]) - 2] for split in ("train", "test"))
    with threadpool_limits(1):
        found["trees"] = trees_error(data, *rows, seed)
        found["trees, same inputs"] = trees_error(data, data.train[0], data.test[0], seed)
    return found


def compare(folder, names, jobs):
    cases = list(product(names, SEEDS))
    with ProcessPoolExecutor(jobs) as pool:
        work = [pool.submit(errors, options(folder, name), seed) for name, seed in cases]
        done = dict(zip(cases, (each.result() for each in work), strict=True))
    rows = []
    for name in names:
        mean = {key: fmean(done[name, seed][key] for seed in SEEDS) for key in done[name, 0]}
        ratios = [mean[key] / mean["trees"] for key in ("table-net", "mlp")]
        rows.append([name, mean["trees"], *ratios, mean["table-net"] / mean["trees, same inputs"]])
    overall = [geometric_mean(column) for column in list(zip(*rows, strict=True))[2:]]
    headers = ["", "trees' error", "table-net / trees", "mlp / trees", "/ trees, same inputs"]
    rows.append(["geometric mean", None, *overall])
    print(tabulate(rows, headers, floatfmt=["", ".4g", ".3f", ".3f", ".3f"]))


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
def main(data, names, jobs):
    compare(data.absolute() / "tables", names, jobs)
    time_whole_runs(data.absolute() / "tables")


if __name__ == "__main__":
    main()
