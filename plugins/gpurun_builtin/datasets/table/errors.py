"""An error whose advice `predict` can leave out."""

import gpurun


class TableError(gpurun.InputError):
    """A problem in a table, and advice that names an option of the experiment file."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(f"{problem} {advice}".rstrip())
        self.problem = problem
