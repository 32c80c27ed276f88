"""start_from: first weights from a file or a run, and what else must come along with them."""

import json
from dataclasses import replace
from pathlib import Path

from gpurun.assembly.assemble import Assembly, assemble
from gpurun.assembly.stage import Stage
from gpurun.contract.errors import InputError
from gpurun.experiment.experiment import Experiment, dump
from gpurun.explain import explaining
from gpurun.store import catalog
from gpurun.store.folder import Record
from gpurun.training.preprocessing import Recipe


def assemble_from_start(experiment: Experiment, stage: Stage, seeds: int = 1) -> Assembly:
    reference = experiment.start_from
    if not reference or Path(reference).is_file():
        return assemble(experiment, stage, Path(reference) if reference else None, seeds=seeds)
    with explaining(InputError, f"{experiment.label}: start_from"):
        run = catalog.find_run(stage.host.runs_dir, reference)
        record, stored = run.record(), run.data()
        if record["status"] != "finished":
            raise InputError(f"{record['id']} has not finished. Resume it first.")
        # The weights expect inputs scaled as they were then, unless the user now asks otherwise.
        asked = record["experiment"]["preprocess"].get("normalize")
        same = asked == dump(experiment.preprocess).get("normalize")
        recipe = Recipe(**stored["preprocess"]) if same else None
    experiment = replace(experiment, start_from=str(run.path))
    assembly = assemble(experiment, stage, run.weights_file, recipe, seeds)
    assembly.warnings.extend(_risks(assembly, record, stored))
    return assembly


def _risks(assembly: Assembly, earlier: Record, stored: Record) -> list[str]:
    experiment, then, name = assembly.experiment, earlier["experiment"], earlier["id"]
    risks = []
    same_rows = earlier["data"]["fingerprint"] == assembly.loaded.fingerprint
    same_source = then["dataset"] == experiment.document(assembly.code.folders)["dataset"]
    if same_source and not same_rows and then["seed"] != experiment.seed:
        risks.append(
            f"{name} split this data with another seed, so it has trained on rows that are now "
            f"test rows, and the scores will be too good. Set seed = {then['seed']}."
        )
    held_out = (then["seed"], then.get("train", {}).get("validation", 0))
    share = experiment.train.validation
    if (same_rows or same_source) and share and held_out != (experiment.seed, share):
        risks.append(
            f"{name} has trained on rows that are now held out, so the validation scores will be "
            "too good. Give both runs the same seed and train.validation."
        )
    classes = list(assembly.info.classes or ())
    if classes != (stored["info"]["classes"] or []):
        risks.append(f"The classes, or their order, are not those that {name} was trained on.")
    elif (
        not same_source
        and json.loads(json.dumps(dict(assembly.loaded.data.state))) != stored["state"]
    ):
        risks.append(
            f"Check that the inputs' columns and codes are those that {name} was trained on."
        )
    return risks
