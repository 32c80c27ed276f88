from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpurun.contract.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Fold:
    """One of the `count` parts that cross-validation cuts the training rows into."""

    index: int
    count: int
    seed: int

    def validates(self, targets: NDArray[Any]) -> NDArray[Any]:
        """For each training row, whether it is in this fold. Integer targets are spread evenly."""
        rows = len(targets)
        if rows < self.count:
            raise InputError(
                f"{rows} training rows cannot make {self.count} folds", key="train.folds"
            )
        strata = targets if targets.dtype.kind == "i" and targets.ndim == 1 else np.zeros(rows)
        lots = np.random.PCG64([self.seed % 2**64, *b"fold"]).random_raw(rows)
        is_in = np.zeros(rows, bool)
        is_in[np.lexsort((lots, strata))[self.index :: self.count]] = True
        return is_in
