"""Reads users' files into features, a target and weights. Only the columns in use are checked."""

import dataclasses
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsl.cli.cells import Column
from jaxsl.cli.columns import assign_roles
from jaxsl.cli.formats import check_format, read_sheet
from jaxsl.cli.options import DataOptions, refuse
from jaxsl.cli.sheet import Sheet, advising


class Dataset(NamedTuple):
    X: Any
    y: np.ndarray
    weights: np.ndarray | None
    categorical: tuple[int, ...]
    """The positions in `X` of the columns in `--categorical`."""
    groups: np.ndarray | None = None
    fold_column: np.ndarray | None = None

    def names(self, positions: tuple[int, ...]) -> tuple[str, ...]:
        return tuple(self.X.columns[j] for j in positions)

    def text_columns(self) -> tuple[int, ...]:
        return tuple(j for j, kind in enumerate(self.X.dtypes) if not pd.api.types.is_numeric_dtype(kind))


def read_datasets(
    options: DataOptions, classify: bool, test_file: Path | None = None, **markers: str
) -> tuple[Dataset, Dataset | None]:
    """The rows of `options.file`, and the same columns of `test_file`.

    `markers` name the columns of `groups` and `fold_column`, which say what rows belong together.
    """
    if options.file is None:
        raise ValueError("Give a FILE to read, and name the column to predict with --target.")
    check_format(options, [path for path in (options.file, test_file) if path])
    sheet = read_sheet(options.file, options)
    with advising(sheet.advice):
        train = _dataset(sheet, options, classify, markers, None)
    if options.merge_labels and not (classify or markers or train.text_columns()):
        refuse(["merge_labels"], "on a regression with no text column")
    if test_file is None:
        return train, None
    names, sheet = list(train.X.columns), read_sheet(test_file, options)
    with advising(sheet.advice):
        test = _dataset(
            sheet, dataclasses.replace(options, features=names, ignore=None, weights=None), classify, {}, train
        )
    return train, test._replace(X=test.X.set_axis(names, axis=1))


def _dataset(
    sheet: Sheet, options: DataOptions, classify: bool, markers: Mapping[str, str], train: Dataset | None
) -> Dataset:
    """With `train`, the sheet is a test file, and each feature is read as it was there."""
    roles = assign_roles(sheet, options, markers)

    def feature(j: int, position: int) -> Column:
        if train is not None and j in train.text_columns():
            return Column(sheet, position, options, "text", train.X.iloc[:, j].dropna().unique())
        role = "label" if position in roles.categorical else "feature" if train is None else "number"
        return Column(sheet, position, options, role)

    features = {position: feature(j, position) for j, position in enumerate(roles.features)}
    target = Column(sheet, roles.target, options, "label" if classify else "target")
    marking = {option: Column(sheet, position, options, "label") for option, position in roles.markers.items()}
    weighting = {} if roles.weights is None else {roles.weights: Column(sheet, roles.weights, options, "number")}
    others = {roles.markers[option]: column for option, column in marking.items()} | {roles.target: target} | weighting
    needed = [*others.items(), *([] if options.impute else features.items())]

    keep = ~np.any([column.missing for _, column in needed], axis=0)
    if not keep.any():
        emptiest = max(needed, key=lambda entry: entry[1].missing.sum())[0]
        raise ValueError(
            f"{sheet.source}: every row lacks a value, most often in column {sheet.header[emptiest]!r}. "
            "Fill it in, or leave a feature out with --ignore or --features."
        )
    y = target.values(keep)
    X = pd.DataFrame({sheet.header[position]: _feature(column, keep) for position, column in features.items()})
    weights = None if roles.weights is None else weighting[roles.weights].values(keep)
    if not options.drop_missing:
        for position, column in needed:
            column.refuse_missing("add --drop-missing" + " or --impute" * (position not in others))
    if not keep.all():
        dropped = f"dropped {(~keep).sum():,} of {len(keep):,} rows for missing values"
        warnings.warn(f"{sheet.source}: {dropped}.", stacklevel=2)
    for column in features.values():
        if train is None and column.missing[keep].all():
            raise column.error(np.argmax(keep), "no row has a value to fill the gaps with. Leave it out with --ignore.")

    if roles.weights is not None and weights is not None and (weights < 0).any():
        raise weighting[roles.weights].error(np.flatnonzero(keep)[np.argmax(weights < 0)], "a weight must be >= 0.")
    marks = {option: column.identifiers(keep) for option, column in marking.items()}
    return Dataset(X, y, weights, tuple(map(roles.features.index, roles.categorical)), **marks)


def _feature(column: Column, keep: np.ndarray) -> Any:
    """Booleans are 0 and 1. With gaps they keep their type, so that `Impute` fills in the commoner and not a mean."""
    values = column.values(keep)
    has_gaps = column.is_boolean and not column.is_text and column.missing[keep].any()
    return pd.array(values, dtype="boolean") if has_gaps else values
