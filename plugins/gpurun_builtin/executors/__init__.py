"""The built-in executors, which run a sweep's trials. Listing them imports only their options."""

import re

from pydantic import Field, field_validator

import gpurun

# The host is a name, an IPv4 address, or an IPv6 address in brackets.
_ADDRESS = re.compile(r"(?:[\w.-]+|\[[\w:.]+\]):(?P<port>[0-9]{1,5})")
_HIGHEST_PORT = 65535
_SBATCH_OPTION = re.compile(r"(?:--)?(?P<name>[a-z][a-z-]+)(?:=.*)?", re.DOTALL)
_NAMED_SBATCH_OPTIONS = ("partition", "time", "gres", "mem", "account")
# With any of these, a sweep would lose track of its jobs, or they of their work.
_RESERVED_SBATCH_OPTIONS = (
    "array",
    "clusters",
    "error",
    "export",
    "export-file",
    "job-name",
    "open-mode",
    "output",
    "parsable",
    "quiet",
    "test-only",
    "wait",
    "wrap",
)


class LocalOptions(gpurun.Options):
    jobs: int = Field(1, ge=1, le=256)
    """Worker processes. The cores are divided among them."""


class RayOptions(gpurun.Options):
    address: str
    """HOST:PORT of a running cluster's head."""
    jobs: int | None = Field(None, ge=1)
    """Trials at once. Default: the cluster's GPUs, or else its CPUs."""

    @field_validator("address")
    @classmethod
    def _is_host_and_port(cls, address: str) -> str:
        # Given "local", Ray would start a cluster of its own.
        match = _ADDRESS.fullmatch(address)
        if not match or int(match["port"]) > _HIGHEST_PORT:
            raise ValueError("should be HOST:PORT, as `ray start --head` prints it")
        return address


class SlurmOptions(gpurun.Options):
    jobs: int = Field(16, ge=1)
    """Slurm jobs that are queued or running at once."""
    partition: str | None = None
    """As for sbatch."""
    time: str | int | None = None
    """The limit of each job, such as 90 for minutes, "4:00:00" or "2-0"."""
    gres: str | None = None
    """Such as "gpu:1"."""
    mem: str | int | None = None
    """Such as "16G"."""
    account: str | None = None
    """As for sbatch."""
    sbatch: list[str] = Field(default_factory=list)
    """Any other options of sbatch, by their long names: "qos=high" or "exclusive"."""

    @field_validator("sbatch")
    @classmethod
    def _are_long_options(cls, options: list[str]) -> list[str]:
        for option in options:
            match = _SBATCH_OPTION.fullmatch(option)
            if not match:
                raise ValueError(f"{option!r} should be a long option of sbatch, such as qos=high")
            name = match["name"]
            if name in _NAMED_SBATCH_OPTIONS:
                raise ValueError(f"{name} is an option of the sweep itself")
            # sbatch takes the start of a name for the whole.
            if any(reserved.startswith(name) for reserved in _RESERVED_SBATCH_OPTIONS):
                raise ValueError(f"{name} cannot be given, since the sweep must follow its jobs")
        return options

    def sbatch_arguments(self) -> list[str]:
        named = {name: getattr(self, name) for name in _NAMED_SBATCH_OPTIONS}
        arguments = [f"--{name}={value}" for name, value in named.items() if value is not None]
        return arguments + [f"--{option.removeprefix('--')}" for option in self.sbatch]


@gpurun.hookimpl
def gpurun_executors() -> list[gpurun.Component]:
    return [
        gpurun.Component(
            name="local",
            summary="Worker processes on this machine",
            options=LocalOptions,
            build="gpurun_builtin.executors.local:LocalExecutor",
        ),
        gpurun.Component(
            name="ray",
            summary="The nodes of a running Ray cluster",
            options=RayOptions,
            build="gpurun_builtin.executors.ray:RayExecutor",
        ),
        gpurun.Component(
            name="slurm",
            summary="Jobs on a Slurm cluster",
            options=SlurmOptions,
            build="gpurun_builtin.executors.slurm:SlurmExecutor",
        ),
    ]
