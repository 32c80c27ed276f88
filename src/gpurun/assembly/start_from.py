"""start_from: first weights from a file or a run, and what else must come along with them."""

import json
from dataclasses import dataclass
from pathlib import Path

from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.experiment.experiment import Experiment
from gpurun.experiment.parts import dump
from gpurun.experiment.usercode import CodeSnapshot
from gpurun.process.explain import explaining
from gpurun.store import catalog
from gpurun.store.folder import RunFolder
from gpurun.store.records import Json, RunRecord
from gpurun.training.preprocessing import PreprocessSpec
from gpurun.training.splits import LoadedData


@dataclass(frozen=True)
class EarlierRun:
    folder: RunFolder
    record: RunRecord
    data: Json
    """Its data.json."""

    @classmethod
    def find(cls, experiment: Experiment, runs_dir: Path) -> "EarlierRun | None":
        """None where start_from is absent, or is a file of weights."""
        if not experiment.start_from or Path(experiment.start_from).is_file():
            return None
        with explaining(InputError, "start_from"):
            folder = catalog.find_run(runs_dir, experiment.start_from)
            if (record := folder.record()).status != "finished":
                raise InputError(f"{record.id} has not finished. Resume it first.")
            return cls(folder, record, folder.data())

    def scaling(self, experiment: Experiment) -> PreprocessSpec | None:
        """The weights expect inputs scaled as they were then, unless the user asks otherwise."""
        asked = self.record.experiment["preprocess"].get("normalize")
        is_same = asked == dump(experiment.preprocess).get("normalize")
        return PreprocessSpec(**self.data["preprocess"]) if is_same else None

    def risks(
        self, experiment: Experiment, code: CodeSnapshot, loaded: LoadedData, info: DataInfo
    ) -> list[str]:
        then, name, risks = self.record.experiment, self.record.id, []
        same_rows = self.record.data.fingerprint == loaded.fingerprint
        same_source = then["dataset"] == experiment.dataset.table(code.folders)
        if same_source and not same_rows and then["seed"] != experiment.seed:
            risks.append(
                f"{name} split this data with another seed, so it has trained on rows that are now "
                f"test rows, and the scores will be too good. Set seed = {then['seed']}."
            )
        held_out = (then["seed"], then.get("train", {}).get("validation", 0))
        share = experiment.train.validation
        if (same_rows or same_source) and share and held_out != (experiment.seed, share):
            risks.append(
                f"{name} has trained on rows that are now held out, so the validation scores will "
                "be too good. Give both runs the same seed and train.validation."
            )
        state = json.loads(json.dumps(dict(loaded.data.state)))
        if list(info.classes or ()) != (self.data["info"]["classes"] or []):
            risks.append(f"The classes, or their order, are not those that {name} was trained on.")
        elif not same_source and state != self.data["state"]:
            risks.append(
                f"Check that the inputs' columns and codes are those that {name} was trained on."
            )
        return risks
