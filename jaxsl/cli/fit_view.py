"""A fit in the forms that the commands write."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxsl.base.composite import BehindSteps
from jaxsl.report.table import Table, strict_json
from jaxsl.studies.fits.result import Fit


class FitView(NamedTuple):
    fit: Fit

    def table(self) -> Table:
        return self.fit.table()

    def to_latex(self, path: Path) -> str:
        return self.fit.to_latex(path)

    def to_dict(self) -> dict[str, Any]:
        fit = self.fit
        facts = {"model": fit.model.name, "status": str(fit.status), "steps": fit.steps, "dtype": fit.dtype}
        facts |= {} if fit.labels is None else {"classes": fit.labels}
        return strict_json(facts | self._values())

    def to_frame(self) -> Any:
        """One row per number, named as in `coef[2]`."""
        import pandas as pd

        rows = []
        for name, values in self._values().items():
            if isinstance(values, dict):
                rows += [(f"{name}[{key}]", value) for key, value in values.items()]
            else:
                rows += [(name + str(list(index) or ""), value) for index, value in np.ndenumerate(values)]
        return pd.DataFrame(rows, columns=["name", "value"])

    def _values(self) -> dict[str, Any]:
        values = {"train_error": self.fit.train_error} | self.fit.described
        if "coef" in values and isinstance(self.fit.chosen_model(), BehindSteps):  # they are not the file's columns
            values["coef_names"] = self.fit.coef_names
        return {name: value for name, value in values.items() if value is not None}
