"""The first phase of checking: syntax, names and declared options, with all problems at once."""

import re
from pathlib import Path
from typing import Any

from gpurun.components.registry import Registry
from gpurun.config import defaults, settings
from gpurun.config.experiment import NO_DATASET, Experiment
from gpurun.config.layers import BY_STEPS, DEFAULT_OPTIMIZER, Table, as_table, flatten, is_within
from gpurun.config.part_tables import PartChecker
from gpurun.config.parts import Part, dump, is_code
from gpurun.config.source import Source
from gpurun.contract import spelling
from gpurun.contract.errors import InputError
from gpurun.contract.images import Resize
from gpurun.usercode import live

TO_WRITE = "TO WRITE: "
"""How a value begins that a script's draft leaves to the user."""
_NEED_TRAIN = ("optimizer", "optimizers", "scheduler")
# The file's first-level keys that settings.Top does not have.
_TABLES_AND_LISTS = (
    "model",
    "dataset",
    "preprocess",
    "device",
    "train",
    *_NEED_TRAIN,
    "sweep",
    "trackers",
    "callbacks",
)


def resolve(source: Source, registry: Registry) -> Experiment:
    """Checks a source, and fills in its defaults. Imports none of the user's code."""
    return _Resolver(source, registry).experiment()


def resolve_executor(table: Table, registry: Registry) -> Part:
    """Checks the table that names a sweep's executor."""
    _refuse_options_of_others(table, registry)
    source = Source(label="the sweep", folder=str(Path.cwd()), document={})
    checker = PartChecker(source, registry)
    executor = checker.part("executor", "executor", table)
    checker.finish()
    assert executor
    return executor


def _refuse_options_of_others(table: Table, registry: Registry) -> None:
    """Refuses an option that another executor takes and this one does not."""
    for chosen in registry.named(table["name"], "executor"):
        foreign = table.keys() - chosen.component.options.model_fields.keys()
        for entry in registry.of_kind("executor"):
            for key in sorted(foreign & entry.component.options.model_fields.keys()):
                owner = f"the executor {entry.component.name}"
                raise InputError(f"{spelling.option(key)} is for {owner}, not {table['name']}")


def is_unwritten(value: object) -> bool:
    return isinstance(value, str) and value.startswith(TO_WRITE)


def left_to_write(document: Table) -> dict[str, str]:
    """Returns what a draft's marks ask for, by their keys."""
    marks = {key: value for key, value in flatten(document).items() if is_unwritten(value)}
    return {key: mark.removeprefix(TO_WRITE) for key, mark in marks.items()}


class _Resolver(PartChecker):
    """Checks one table after another. Where one has a problem, None stands in for it."""

    def __init__(self, source: Source, registry: Registry) -> None:
        super().__init__(source, registry)
        self._defaults: Table = {}
        """What the model's defaults have filled in, by dotted key."""

    def add(self, key: str, problem: str) -> None:
        if any(is_within(key, default_key) for default_key in self._defaults):
            problem += " (This is the model's default.)"
        super().add(key, problem)

    def experiment(self) -> Experiment:
        document = self.source.merged()
        self._refuse_unwritten(document)
        tables = {key: document.pop(key) for key in _TABLES_AND_LISTS if key in document}
        top = self.options(
            "", settings.Top, document, siblings=(*_TABLES_AND_LISTS, "extends", "variants")
        )
        model = self._required_part("model", tables)
        self._defaults = self._apply_defaults(model, tables)
        fields: dict[str, Any] = {
            "model": model,
            "dataset": self._dataset(tables),
            "preprocess": self._preprocess(tables.get("preprocess", {})),
            "trackers": self.parts("trackers", "tracker", tables.get("trackers")),
            "callbacks": self.parts("callbacks", "callback", tables.get("callbacks")),
            **self._device_fields(tables.get("device", {})),
            **self._training_fields(tables),
        }
        start_from = None
        if top and top.start_from:
            start_from = self._start_from(top.start_from)
        self.finish()
        assert top
        self.loader.change_rules(script_args=top.script_args)
        if not self.source.is_stored:
            self.notes += live.notes_on(self.source.merged())
        return Experiment(
            label=self.source.label,
            name=top.name,
            seed=top.seed,
            deterministic=top.deterministic,
            start_from=start_from,
            script_args=tuple(top.script_args),
            tags=tuple(dict.fromkeys(top.tags)),
            note=top.note,
            variant=self.source.names.get("variant"),
            defaults=self._defaults,
            notes=tuple(dict.fromkeys(self.notes)),
            has_old_rules=self.source.has_old_rules,
            trained_in=self.source.trained_in,
            loader=self.loader,
            **fields,
        )

    def _refuse_unwritten(self, document: Table) -> None:
        """Refuses a draft in which something is still marked as left to write."""
        for key, text in left_to_write(document).items():
            self.add(key, f"is left to write: {text}")
        self.finish()

    def _required_part(self, key: str, tables: Table) -> Part | None:
        if key in tables:
            return self.part(key, key, tables[key])
        self.add(key, f'is required: add [{key}] with name = "...". `gpurun plugins` lists them.')
        return None

    def _dataset(self, tables: Table) -> Part | None:
        """Checks [dataset], which an objective or a step function can do without."""
        train = tables.get("train")
        has_own_code = isinstance(train, dict) and train.keys() & {"objective", "step_function"}
        # `predict` reads a stored run without those two.
        if "dataset" not in tables and (has_own_code or self.source.is_stored):
            return NO_DATASET
        return self._required_part("dataset", tables)

    def _apply_defaults(self, model: Part | None, tables: Table) -> Table:
        """Fills the model's defaults into the tables, and returns those that were taken."""
        declared = {}
        if model and not self.source.is_stored:
            with self.at("model"):
                declared = defaults.declared_by(model)
        if "train" in tables:
            self._note_omitted_callbacks(tables.get("callbacks"), declared.get("callbacks", []))
        return defaults.apply(declared, tables, self.option_keys)

    def _note_omitted_callbacks(self, given: Any, default: list[Any]) -> None:
        if not given or not isinstance(given, list):
            return
        names = [table.get("name") for table in map(as_table, given) if isinstance(table, dict)]
        for name in default:
            if isinstance(name, str) and name not in names:
                self.notes.append(
                    f"callbacks leaves out the model's default, {name!r}. List that too to keep it."
                )

    def _start_from(self, text: str) -> str:
        """Returns an absolute path, or else a run's id, which the runner looks up."""
        path = self.path("start_from", text)
        may_be_an_id = re.fullmatch(r"[\w.-]{1,200}", text)
        if may_be_an_id and not path.exists():
            return text
        return str(path)

    def _preprocess(self, value: Any) -> settings.Preprocess | None:
        table = self.table("preprocess", value)
        if "normalize" in table:
            table["normalize"] = self._normalize(table["normalize"])
        if "resize" in table:
            table["resize"] = self._resize(table["resize"])
        return self.options("preprocess", settings.Preprocess, table)

    def _normalize(self, value: Any) -> Any:
        """Returns true, false, or a table with a list for each of mean and std."""
        if isinstance(value, bool):
            return value
        if not isinstance(value, dict):
            self.add("preprocess.normalize", "should be true, false or {mean = ..., std = ...}")
            return value
        lists = {}
        for name, item in value.items():
            lists[name] = item if isinstance(item, list) else [item]
        checked = self.options("preprocess.normalize", settings.Normalize, lists)
        if not checked:
            return value
        return dump(checked)

    def _resize(self, value: Any) -> Any:
        """Returns false, or the whole table that a side or a size is short for."""
        if value is False:
            return value
        table = {"size": value}
        if isinstance(value, dict):
            table = dict(value)
        side = table.get("size")
        if type(side) is int:
            table["size"] = [side, side]
        checked = self.options("preprocess.resize", Resize, table)
        if not checked:
            return value
        return dump(checked)

    def _device_fields(self, value: Any) -> Table:
        table = self.table("device", as_table(value))
        name = table.get("name", "auto")
        backend = None
        if name == "auto":
            self.pop_replaced_options("device", "backend", name, table)
        elif isinstance(name, str):
            option_keys = [key for key in table if key not in ("name", "threads")]
            options = {key: table.pop(key) for key in option_keys}
            backend = self._backend(name, options)
        device = self.options("device", settings.DeviceSettings, table)
        return {"device": device, "backend": backend}

    def _backend(self, device_name: str, options: Table) -> Part | None:
        if device_name.lower() == "gpu":
            self.add("device.name", "there is no backend 'gpu'. Did you mean 'cuda'?")
            return None
        return self.part("device", "backend", {"name": device_name.partition(":")[0], **options})

    def _training_fields(self, tables: Table) -> Table:
        if "train" not in tables:
            for key in _NEED_TRAIN:
                if key in tables:
                    self.add(key, "needs [train]. Without that the model is only evaluated.")
        table = self.table("train", tables.get("train", {}))
        for step_key, epoch_key in BY_STEPS.items():
            self._keep_one_of(table, step_key=step_key, epoch_key=epoch_key)
        written = frozenset(key for key in table if f"train.{key}" not in self._defaults)
        named = {key: table.pop(key, None) for key in live.NAMED_IN_TRAIN}
        if named["loss"] is not None and named["objective"] is not None:
            self.add("train.loss", "train.objective replaces the loss: give only one of them")
        train = self.options("train", settings.Train, table, siblings=named)
        if train and not train.epochs:
            # The model is only evaluated, so its optimizers and its scheduler are left out.
            tables = {}
        optimizer = self.part(
            "optimizer", "optimizer", tables.get("optimizer", {}), DEFAULT_OPTIMIZER
        )
        optimizer_tables = self.table("optimizers", tables.get("optimizers", {}))
        return {
            "trains": "train" in tables,
            "train": train,
            "written": written,
            "loss": self.part("train.loss", "loss", named["loss"]),
            "objective": self.part("train.objective", "objective", named["objective"]),
            "step_function": self.part(
                "train.step_function", "step_function", named["step_function"]
            ),
            "sampler": self._sampler(named["sampler"]),
            "metrics": self.parts("train.metrics", "metric", named["metrics"]),
            "optimizer": optimizer,
            "optimizers": self._optimizers(optimizer_tables, optimizer),
            **self._scheduler_fields(tables.get("scheduler")),
        }

    def _keep_one_of(self, train: Table, *, step_key: str, epoch_key: str) -> None:
        """Refuses both keys of a pair, unless a flag gives one, which then replaces the file's."""
        if step_key not in train or epoch_key not in train:
            return
        keys = (step_key, epoch_key)
        from_file = [key for key in keys if not self.source.override_of(f"train.{key}")]
        if len(from_file) == 1:
            del train[from_file[0]]
        else:
            self.add(f"train.{step_key}", f"stands in place of {epoch_key}: give only one of them")

    def _sampler(self, value: Any) -> Part | str | None:
        if as_table(value) == {"name": "balanced"}:
            return "balanced"
        return self.part("train.sampler", "sampler", value)

    def _optimizers(self, tables: Table, default: Part | None) -> dict[str, Part | None]:
        """Checks each submodule's optimizer. One without a `name` is [optimizer] with changes."""
        optimizers = {}
        for submodule, table in _by_submodule(tables).items():
            key = f"optimizers.{submodule}"
            if submodule == "default":
                self.add(key, "is the name of [optimizer]. Write that, or rename the submodule.")
            elif not isinstance(table, dict):
                self.add(key, "should be a submodule's table, such as [optimizers.generator]")
            elif "name" in table:
                optimizers[submodule] = self.part(key, "optimizer", table)
            elif default:
                optimizers[submodule] = self.part(key, "optimizer", default.table() | table)
        return optimizers

    def _scheduler_fields(self, value: Any) -> Table:
        """Checks [scheduler], whose keys are partly the scheduler's and partly the core's."""
        common: Table = {}
        if isinstance(value, dict) and isinstance(value.get("name"), str):
            name = value["name"]
            if is_code(name):
                common_keys = set(settings.Scheduling.model_fields)
            else:
                common_keys = {"warmup_steps"} - self.option_keys("scheduler", name)
            common = {key: value.pop(key) for key in sorted(common_keys) if key in value}
        return {
            "scheduler": self.part("scheduler", "scheduler", value),
            "scheduling": self.options("scheduler", settings.Scheduling, common),
        }


def _by_submodule(tables: Table, prefix: str = "") -> Table:
    """Returns the tables of [optimizers] by their submodules' dotted names.

    [optimizers.body.stem] is a table within a table, and means the submodule body.stem.
    """
    found: Table = {}
    for name, table in tables.items():
        submodule = prefix + name
        if name != "name":
            table = as_table(table)
        if not isinstance(table, dict):
            found[submodule] = table
            continue
        inner_tables = {}
        # The user's own optimizer may take a table as an argument.
        if not is_code(str(table.get("name"))):
            inner_tables = {key: item for key, item in table.items() if isinstance(item, dict)}
        options = {key: item for key, item in table.items() if key not in inner_tables}
        if options or not inner_tables:
            found[submodule] = found.get(submodule, {}) | options
        for inner, inner_options in _by_submodule(inner_tables, f"{submodule}.").items():
            found[inner] = found.get(inner, {}) | inner_options
    return found
