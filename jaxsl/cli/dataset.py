"""Reads users' files into features, a target and weights. Only the columns in use are checked."""

import dataclasses
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsl.cli.cells import Column, check_marks
from jaxsl.cli.columns import assign_roles
from jaxsl.cli.options import DataOptions, given, refuse
from jaxsl.cli.sheet import is_parquet, read_sheet

_TEXT_FORMAT = "sep", "decimal", "thousands", "skip_rows", "encoding"


class Dataset(NamedTuple):
    X: Any
    y: np.ndarray
    weights: np.ndarray | None
    categorical: tuple[int, ...]
    """Positions in `X`."""
    groups: np.ndarray | None = None
    fold_column: np.ndarray | None = None


def read_datasets(
    options: DataOptions, classify: bool, test_file: Path | None = None, **markers: str
) -> tuple[Dataset, Dataset | None]:
    """The rows of `options.file`, and the same columns of `test_file`.

    `markers` name the columns of `groups` and `fold_column`, which say what rows belong together.
    """
    if options.file is None:
        raise ValueError("Give a FILE to read, and name the column to predict with --target.")
    if all(is_parquet(path) for path in (options.file, test_file) if path):
        refuse([name for name in given(options) if name in _TEXT_FORMAT], "on a Parquet file")
    if not classify and not markers and options.merge_labels:
        refuse(["merge_labels"], "on a regression")
    check_marks(options)
    train = _read(options.file, options, classify, markers)
    if test_file is None:
        return train, None
    names = list(train.X.columns)
    test = _read(test_file, dataclasses.replace(options, features=names, ignore=None, weights=None), classify, {})
    return train, test._replace(X=test.X.set_axis(names, axis=1))


def _read(path: Path, options: DataOptions, classify: bool, markers: Mapping[str, str]) -> Dataset:
    sheet = read_sheet(path, options)
    roles = assign_roles(sheet, options, markers)
    labelled = [*roles.categorical, *[roles.target] * classify]
    used = [position for position in (roles.target, *roles.features, roles.weights) if position is not None]
    columns = {position: Column(sheet, position, options, position in labelled) for position in used}
    marking = {option: Column(sheet, position, options, True) for option, position in roles.markers.items()}
    checked = {roles.markers[option]: column for option, column in marking.items()} | columns

    keep = ~np.any([column.missing for column in checked.values()], axis=0)
    if not keep.any():
        emptiest = max(checked, key=lambda position: checked[position].missing.sum())
        raise ValueError(
            f"{path}: every row lacks a value, most often in column {sheet.header[emptiest]!r}. "
            "Fill it in, or leave a feature out with --ignore or --features."
        )
    values = {position: column.values(keep) for position, column in columns.items()}
    if not options.drop_missing:
        for column in checked.values():
            column.refuse_missing()
    if not keep.all():
        warnings.warn(f"{path}: dropped {(~keep).sum():,} of {len(keep):,} rows for missing values.", stacklevel=2)

    weights = None
    if roles.weights is not None and ((weights := values[roles.weights]) < 0).any():
        raise columns[roles.weights].error(sheet.cells.index[keep][np.argmax(weights < 0)], "a weight must be >= 0.")
    X = pd.DataFrame({sheet.header[position]: values[position] for position in roles.features})
    marks = {option: column.identifiers(keep) for option, column in marking.items()}
    return Dataset(X, values[roles.target], weights, tuple(map(roles.features.index, roles.categorical)), **marks)
