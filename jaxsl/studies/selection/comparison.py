"""The paired difference between two cells of a cross-validation."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxsl.report.table import Table, Tabular, estimates, strict_json


@dataclass(frozen=True, repr=False, eq=False)
class FoldComparison(Tabular):
    """The first cell's error less the second's, on the same folds.

    Attributes:
        error: The difference. Below 0, the first cell is better.
        stderr: Its standard error, from the spread of `fold_errors`.
        fold_errors: The difference in each fold.
        unreliable: Whether either cell is.
    """

    _title: str
    error: float
    stderr: float
    fold_errors: np.ndarray
    unreliable: bool

    @property
    def notes(self) -> list[str]:
        """What the standard error leaves out. The table ends with these."""
        if len(self.fold_errors) == 1:
            notes = ["A single split has no spread of folds, so it gives no standard error."]
        else:
            notes = [
                f"± is one standard error, from the differences in {len(self.fold_errors):,} folds. It treats them as "
                "independent, though they share training rows. So it leaves out how the fits would change with "
                "another sample of rows, and tends to be too small. It also leaves out any choice of these two cells "
                "by their errors."
            ]
        return notes + ["A cell is unreliable, and so is the difference. Its notes say why."] * self.unreliable

    def to_dict(self) -> dict[str, Any]:
        """The attributes as strict JSON."""
        return strict_json(
            {name: getattr(self, name) for name in ("error", "stderr", "fold_errors", "unreliable", "notes")}
        )

    def table(self) -> Table:
        difference = estimates(np.array(self.error), np.array(self.stderr))
        return Table(self._title, {"": ["error"], "difference": difference}, self.notes)
