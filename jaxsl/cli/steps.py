"""The steps that go before a model: filling missing values, coding categories, and standardising."""

from typing import TYPE_CHECKING, Any

import jaxsl as sl

if TYPE_CHECKING:
    from jaxsl.cli.dataset import Dataset


def with_steps(model: Any, data: "Dataset | None", *, impute: bool, code: bool, standardize: bool) -> Any:
    """The model in a pipeline, or the model itself if it needs no step.

    Args:
        code: Give the columns of text, and those in `--categorical`, a 0/1 column for each level.
    """
    steps: list[Any] = [sl.Impute()] * impute
    if code and data and data.categorical:
        steps.append(sl.OneHot(data.names(tuple(sorted({*data.text_columns(), *data.categorical})))))
    elif code and data and data.text_columns():
        steps.append(sl.OneHot())
    steps += [sl.Standardize()] * standardize
    return sl.Pipeline(*steps, model) if steps else model
