import json
import statistics
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import gpurun
from support import assert_resumes_exactly, built, cli, cli_json, experiment, table, toy, write


def test_each_row_validates_once_and_the_coding_is_fitted_without_it(here):
    names = [f"n{n}" for n in range(30)]
    (here / "data.csv").write_text(table(name=names, x=range(30), y="aab" * 10))
    dataset = {"name": "table", "path": "data.csv", "target": "y", "categories": ["name"]}
    file = write(here, experiment(dataset=dataset, seed=1))
    result = cli_json("sweep", file, "--folds", 4, "--vary", "optimizer.lr=0.01,0.1", "--jobs", 1)
    assert [trial["fold"] for trial in result["trials"]] == [1, 2, 3, 4] * 2
    trained = []
    for trial in result["trials"][:4]:
        stored = json.loads(Path(result["path"], trial["id"], "data.json").read_text())
        trained.append(seen := set(stored["state"]["features"][0]["categories"]))
        mean = statistics.fmean(int(name[1:]) for name in seen)
        assert stored["preprocess"]["mean"][-1] == pytest.approx(mean)
    with built(experiment(dataset=dataset, seed=1)) as alone:
        every = set(alone.loaded.data.state["features"][0]["categories"])
    assert sorted(name for seen in trained for name in every - seen) == sorted(every)
    assert len(every) == 24 and all(seen < every for seen in trained)
    for group in result["groups"]:
        margin = stats.t.ppf(0.975, 3) * np.std(group["values"], ddof=1) * (1 / 4 + 1 / 3) ** 0.5
        assert group["interval"] == pytest.approx([group["mean"] - margin, group["mean"] + margin])
    assert "seed" not in result["verdict"]
    assert "fold" in cli("sweep", file, "--folds", 2, "--dry-run", "--jobs", 1).stdout


def test_other_data_is_cut_into_even_folds_and_each_seed_cuts_anew():
    held = []
    for seed in range(6):
        with built(experiment(seed=seed, train={"folds": 3})) as training:
            validation, train = training.splits["validation"], training.batch_source.split
            held.append((set(validation.rows.tolist()), training.loaded.fingerprint))
            assert not held[-1][0] & set(train.rows.tolist())
            total = validation.targets.bincount() + train.targets.bincount()
            assert (validation.targets.bincount() - total / 3).abs().max() < 1
    assert sorted(row for rows, _ in held[:3] for row in rows) == list(range(int(total.sum())))
    assert len({fingerprint for _, fingerprint in held[:3]}) == 1 and held[0][0] != held[3][0]


def test_a_fold_resumes_exactly(here):
    (here / "data.csv").write_text(table(x=range(30), y="aab" * 10))
    dataset = {"name": "table", "path": "data.csv", "target": "y"}
    assert_resumes_exactly(experiment(dataset=dataset, seed=4, train={"folds": 3}), [1])


def test_what_cannot_be_cross_validated(here):
    (here / "own.py").write_text(
        "import gpurun, torch\n"
        "def data():\n"
        "    rows = torch.zeros(4, 1), torch.zeros(4, 1)\n"
        "    return gpurun.Data(train=rows, validation=rows)\n"
    )
    for dataset, cause in [("own.py:data", "validation rows of its own"), ("xor", "4 training")]:
        with (
            pytest.raises(gpurun.InputError, match=cause),
            built(experiment(dataset=dataset, train={"folds": 5})),
        ):
            pass
    file = write(here, experiment(dataset=toy("blobs")))
    assert "--folds" in cli("sweep", file, "--folds", 1, status=2).stderr
    assert "give --folds" in cli("sweep", file, "--set", "train.folds=3", status=2).stderr
