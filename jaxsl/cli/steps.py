"""The steps that go before a model: filling gaps, coding text, and standardising."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jaxsl as sl

if TYPE_CHECKING:
    from jaxsl.cli.dataset import Dataset


class Steps(NamedTuple):
    """What the options ask for. The table decides whether `OneHot` is needed."""

    impute: bool
    standardize: bool
    numbers_as_levels: bool
    """Whether `OneHot` also codes the columns of numbers in `--categorical`."""

    def coded_columns(self, data: "Dataset | None", counted: tuple[int, ...] = ()) -> tuple[int, ...]:
        """The positions for `OneHot`. `counted` are those that the model takes as categories itself."""
        if data is None:
            return ()
        listed = data.categorical if self.numbers_as_levels else ()
        return tuple(sorted({*data.text_columns(), *listed} - {*counted}))

    def before(self, model: Any, data: "Dataset | None", counted: tuple[int, ...] = ()) -> Any:
        """The model in a pipeline, or the model itself if it needs no step."""
        steps: list[Any] = [sl.Impute()] * self.impute
        if data and (coded := self.coded_columns(data, counted)):
            by_type = coded == data.text_columns() and not data.categorical
            steps.append(sl.OneHot() if by_type else sl.OneHot(data.names(coded)))
        steps += [sl.Standardize()] * self.standardize
        return sl.Pipeline(*steps, model) if steps else model

    def input_range(self, data: "Dataset | None") -> tuple[float, float]:
        """The least and the greatest number that reaches the model."""
        if data is None:
            return 0.0, 1.0
        coded = self.coded_columns(data)
        numbers = data.X.drop(columns=list(data.names(coded))).astype(float)
        if self.standardize:
            numbers = ((numbers - numbers.mean()) / numbers.std(ddof=0)).fillna(0)
        ends = [*numbers.min(), *numbers.max(), *([0.0, 1.0] if coded else [])]
        return min(ends), max(ends)
