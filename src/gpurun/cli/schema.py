import json

from gpurun.cli import common


@common.command
def command(call: common.Call) -> None:
    """Print the JSON Schema of experiment files, installed plugins included."""
    from gpurun.components.registry import discover
    from gpurun.config.schema import experiment_schema

    schema = experiment_schema(discover())
    call.result(schema, lambda: json.dumps(schema, indent=2))
