"""The built-in executors, which run a sweep's trials. Listing them imports only their options."""

import re

from pydantic import Field, field_validator

import gpurun

# The host is a name, an IPv4 address, or an IPv6 address in brackets.
_ADDRESS = re.compile(r"(?:[\w.-]+|\[[\w:.]+\]):(?P<port>[0-9]{1,5})")
_HIGHEST_PORT = 65535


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
    ]
