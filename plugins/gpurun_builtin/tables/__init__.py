"""The plugin for tables: the data set `table` and the model `table-net`.

A file becomes cells (grid/), then typed columns (columns/), then the model's inputs (build.py).
"""

import gpurun
from gpurun_builtin.tables import options, table_net


@gpurun.hookimpl
def gpurun_datasets() -> list[gpurun.Component]:
    return [
        gpurun.Component(
            name="table",
            summary="A CSV file, workbook or Parquet file of numbers, categories and dates",
            options=options.TableOptions,
            build=f"{__name__}.build:build",
            read=f"{__name__}.predict:read",
        ),
        gpurun.Component(
            name="csv",
            summary="Another name for table",
            options=options.TableOptions,
            build=f"{__name__}.build:build",
            read=f"{__name__}.predict:read",
        ),
    ]


@gpurun.hookimpl
def gpurun_models() -> list[gpurun.Component]:
    return [table_net.COMPONENT]


@gpurun.hookimpl
def gpurun_callbacks() -> list[gpurun.Component]:
    return [table_net.CALLBACK]
