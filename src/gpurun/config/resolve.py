"""The first phase of checking: syntax, names and declared options, with all problems at once."""

import re
from pathlib import Path
from typing import Any

from gpurun.components.registry import Registry
from gpurun.config import defaults, settings
from gpurun.config.experiment import Experiment
from gpurun.config.flags import DEFAULT_OPTIMIZER
from gpurun.config.part_tables import PartChecker
from gpurun.config.parts import Part, dump, is_code
from gpurun.config.source import Source, Table, is_within
from gpurun.contract.images import Resize
from gpurun.usercode import live

_OF_TRAINING = ("optimizer", "optimizers", "scheduler")
_TABLES = ("model", "dataset", "preprocess", "device", "train", *_OF_TRAINING, "sweep")
_LISTS = ("trackers", "callbacks")


def resolve(source: Source, registry: Registry) -> Experiment:
    return _Resolver(source, registry).experiment()


def resolve_executor(table: Table, registry: Registry) -> Part:
    resolver = _Resolver(Source("the sweep", str(Path.cwd()), {}), registry)
    choice = resolver.named("executor", "executor", table)
    resolver.finish()
    assert choice
    return choice


class _Resolver(PartChecker):
    def __init__(self, source: Source, registry: Registry) -> None:
        super().__init__(source, registry)
        self.taken: Table = {}
        """What the model's defaults have filled in, by dotted key."""

    def experiment(self) -> Experiment:
        document = self.source.merged()
        tables = {key: document.pop(key) for key in (*_TABLES, *_LISTS) if key in document}
        top = self.options("", settings.Top, document, (*_TABLES, *_LISTS))
        model = self.required("model", tables)
        self.taken = self.take_defaults(model, tables)
        parts: dict[str, Any] = {
            "model": model,
            "defaults": self.taken,
            "dataset": self.required("dataset", tables),
            "preprocess": self.preprocess(self.table("preprocess", tables.get("preprocess", {}))),
            "trackers": self.listed("trackers", "tracker", tables.get("trackers")),
            "callbacks": self.listed("callbacks", "callback", tables.get("callbacks")),
            **self.device(tables.get("device", {})),
            **self.training(tables),
        }
        start_from = self.start_from(top.start_from) if top and top.start_from else None
        self.finish()
        assert top
        if not self.source.is_stored:
            self.notes += live.notes_on(self.source.merged())
        return Experiment(
            label=self.source.label,
            name=top.name,
            seed=top.seed,
            deterministic=top.deterministic,
            start_from=start_from,
            notes=tuple(dict.fromkeys(self.notes)),
            loader=self.loader,
            **parts,
        )

    def required(self, key: str, tables: Table) -> Part | None:
        if key in tables:
            return self.named(key, key, tables[key])
        self.add(key, f'is required: add [{key}] with name = "...". `gpurun plugins` lists them.')
        return None

    def take_defaults(self, model: Part | None, tables: Table) -> Table:
        declared = {}
        if model and not self.source.is_stored:
            with self.at("model"):
                declared = defaults.declared_by(model)
        if isinstance(given := tables.get("callbacks"), list) and given and "train" in tables:
            named = [each.get("name") if isinstance(each, dict) else each for each in given]
            own = [each for each in declared.get("callbacks", ()) if isinstance(each, str)]
            self.notes += [
                f"callbacks leaves out the model's default, {name!r}. List that too to keep it."
                for name in own
                if name not in named
            ]
        return defaults.apply(declared, tables, self.option_keys)

    def add(self, key: str, problem: str) -> None:
        is_default = any(is_within(key, each) for each in self.taken)
        super().add(key, f"{problem} (This is the model's default.)" if is_default else problem)

    def start_from(self, text: str) -> str:
        """A path where it is one; otherwise a run's id, which the runner looks up."""
        path = self.path("start_from", text)
        return str(path) if not re.fullmatch(r"[\w.-]{1,200}", text) or path.exists() else text

    def preprocess(self, table: Table) -> settings.Preprocess | None:
        given = table.get("normalize", False)
        if isinstance(given, dict):
            lists = {k: v if isinstance(v, list) else [v] for k, v in given.items()}
            if checked := self.options("preprocess.normalize", settings.Normalize, lists):
                table["normalize"] = dump(checked)
        elif not isinstance(given, bool):
            self.add("preprocess.normalize", "should be true, false or {mean = ..., std = ...}")
        if (resize := table.get("resize", False)) is not False:
            resize = dict(resize) if isinstance(resize, dict) else {"size": resize}
            if type(resize.get("size")) is int:
                resize["size"] = [resize["size"]] * 2
            if checked_resize := self.options("preprocess.resize", Resize, resize):
                table["resize"] = dump(checked_resize)
        return self.options("preprocess", settings.Preprocess, table)

    def device(self, value: Any) -> Table:
        table = self.table("device", {"name": value} if isinstance(value, str) else value)
        name, backend = table.get("name", "auto"), None
        if name == "auto":
            self.leave_behind("device", "backend", name, table)
        elif isinstance(name, str):
            own = {k: table.pop(k) for k in list(table) if k not in ("name", "threads")}
            if name.lower() == "gpu":
                self.add("device.name", "there is no backend 'gpu'. Did you mean 'cuda'?")
            else:
                backend = self.named("device", "backend", {"name": name.partition(":")[0], **own})
        device = self.options("device", settings.DeviceSettings, table)
        return {"device": device, "backend": backend}

    def training(self, tables: Table) -> Table:
        if "train" not in tables:
            for key in _OF_TRAINING:
                if key in tables:
                    self.add(key, "needs [train]. Without that the model is only evaluated.")
        table = self.table("train", tables.get("train", {}))
        for keys in settings.BY_STEPS.items():
            self.keep_one(table, keys)
        written = frozenset(key for key in table if f"train.{key}" not in self.taken)
        named = {key: table.pop(key, None) for key in live.NAMED_IN_TRAIN}
        if named["loss"] is not None and named["objective"] is not None:
            self.add("train.loss", "train.objective replaces the loss: give only one of them")
        train = self.options("train", settings.Train, table, named)
        if train and not train.epochs:
            tables = {}
        sampler, optimizer = named["sampler"], tables.get("optimizer", {})
        is_balanced = sampler in ("balanced", {"name": "balanced"})
        default = self.named("optimizer", "optimizer", optimizer, DEFAULT_OPTIMIZER)
        owned = self.table("optimizers", tables.get("optimizers", {}))
        return {
            "trains": "train" in tables,
            "train": train,
            "written": written,
            **{
                key: self.named(f"train.{key}", key, named[key])
                for key in ("loss", "objective", "step_function")
            },
            "sampler": "balanced"
            if is_balanced
            else self.named("train.sampler", "sampler", sampler),
            "metrics": self.listed("train.metrics", "metric", named["metrics"]),
            "optimizer": default,
            "optimizers": self.optimizers(owned, default),
            **self.scheduler(tables.get("scheduler")),
        }

    def keep_one(self, table: Table, keys: tuple[str, str]) -> None:
        """A flag's key takes the place of the file's."""
        if all(key in table for key in keys):
            from_file = [key for key in keys if not self.source.override_of(f"train.{key}")]
            if len(from_file) == 1:
                del table[from_file[0]]
            else:
                self.add(f"train.{keys[0]}", f"stands in place of {keys[1]}: give only one of them")

    def optimizers(self, tables: Table, default: Part | None) -> dict[str, Part | None]:
        """One without a `name` is [optimizer] with some keys changed."""
        found = {}
        for owner, table in _by_submodule(tables).items():
            key = f"optimizers.{owner}"
            if owner == "default":
                self.add(key, "is the name of [optimizer]. Write that, or rename the submodule.")
            elif not isinstance(table, dict):
                self.add(key, "should be a submodule's table, such as [optimizers.generator]")
            elif "name" in table or default:
                inherited = default.table() if default and "name" not in table else {}
                found[owner] = self.named(key, "optimizer", inherited | table)
        return found

    def scheduler(self, value: Any) -> Table:
        table = {"name": value} if isinstance(value, str) else value
        common: Table = {}
        if isinstance(table, dict) and isinstance(name := table.get("name"), str):
            keys = {"warmup_steps"} - self.option_keys("scheduler", name)
            if is_code(name):
                keys = set(settings.Scheduling.model_fields)
            common = {key: table.pop(key) for key in sorted(keys & table.keys())}
        return {
            "scheduler": self.named("scheduler", "scheduler", value),
            "scheduling": self.options("scheduler", settings.Scheduling, common),
        }


def _by_submodule(tables: Table, path: str = "") -> Table:
    """[optimizers.body.stem] is a table within a table, and means the submodule body.stem."""
    found: Table = {}
    for name, table in tables.items():
        own = {"name": table} if isinstance(table, str) and name != "name" else table
        if not isinstance(own, dict):
            found[path + name] = own
            continue
        takes_tables = is_code(str(own.get("name")))
        inner = {k: v for k, v in own.items() if isinstance(v, dict) and not takes_tables}
        keys = {k: v for k, v in own.items() if k not in inner}
        nested = _by_submodule(inner, f"{path}{name}.")
        for owner, each in (({path + name: keys} if keys or not inner else {}) | nested).items():
            found[owner] = found.get(owner, {}) | each
    return found
