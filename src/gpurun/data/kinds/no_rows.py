"""What stands in for the training rows of a job that has no data set."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from gpurun.contract.component import Options
from gpurun.contract.data import Context, Data
from gpurun.data.kinds.split import LabelCheck, Relabel, Split


@dataclass(frozen=True, kw_only=True, eq=False)
class NoRows(Split):
    """Gives the batch None without end. Each counts as one row."""

    has_row_numbers: ClassVar[bool] = False

    rows: Tensor = field(default_factory=lambda: torch.arange(1))

    @property
    def length(self) -> None:
        return None

    def chunk_size(self, rows: int) -> int:
        return 1

    def take(self, index: Tensor) -> None:
        return None

    def as_dataset(self) -> Any:
        return [None]

    def relabelled(self, relabel: Relabel) -> Self:
        return self

    def with_label_check(self, check: LabelCheck) -> Self:
        return self

    def fingerprinted_tensors(self) -> list[Tensor]:
        return []


def build(options: Options, context: Context) -> Data:
    """Builds the data of a job that names none."""
    rows: Any = NoRows()
    return Data(train=rows)
