"""Divides rows into folds. Rows of weight 0 belong to none."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxsl.base.training_sets import UNUSED, Splits
from jaxsl.data.arrays import TrainingSet
from jaxsl.data.checks import check_choice, check_whole
from jaxsl.data.reading import read_vector


class Folding(NamedTuple):
    """The arguments of `cross_validate` that say how to divide the rows."""

    folds: Any = 5
    shuffle: bool = True
    systematic: bool = False
    groups: Any = None
    repeats: int = 1

    def split(self, data: TrainingSet, strata: np.ndarray | None, seed: int) -> Splits:
        """`strata` holds the class numbers to balance, if any."""
        check_choice("shuffle", self.shuffle, (False, True))
        check_choice("systematic", self.systematic, (False, True))
        repeats, live = check_whole("repeats", self.repeats, low=1, high=1000), np.asarray(data.weights) > 0
        groups = None if self.groups is None else read_vector(self.groups, "groups", len(live))
        is_splitter = hasattr(self.folds, "split") and type(self.folds) not in (str, np.str_)
        pairs = None if is_splitter else _as_pairs(self.folds)
        is_count = not is_splitter and pairs is None and not hasattr(self.folds, "__len__")
        if repeats > 1 and not (is_count and self.shuffle and not self.systematic):
            raise ValueError("repeats needs random folds: a number for folds, shuffle=True and systematic=False.")
        if self.systematic and not (is_count and groups is None):
            raise ValueError("systematic=True needs a number for folds, and no groups.")
        if pairs is not None:
            if groups is not None:
                raise ValueError("groups has no effect beside (train, test) pairs. Leave it out.")
            return _from_pairs(pairs, live)
        if is_splitter:
            return _from_pairs(self.folds.split(data.x, data.y, *([] if groups is None else [groups])), live)

        groups, strata = None if groups is None else _codes(groups[live]), None if strata is None else strata[live]
        units, unit = (int(live.sum()), "rows") if groups is None else (int(groups.max()) + 1, "groups")
        if is_count:
            k, rng = check_whole("folds", self.folds, low=2), np.random.default_rng(seed)
            if k > units:
                raise ValueError(
                    f"folds is {k}, but there are only {units} {unit} of positive weight. Use fewer folds."
                )
            lines = [self._draw(k, units, strata, groups, rng) + k * repeat for repeat in range(repeats)]
        elif isinstance(self.folds, str):
            if self.folds != "loo":
                raise ValueError(
                    f"folds must be a number, 'loo', an array, (train, test) pairs or a splitter, got {self.folds!r}."
                )
            lines = [np.arange(units) if groups is None else groups]
        else:
            lines = [_given(self.folds, live, groups)]
        if lines[0].max() == 0:
            raise ValueError("folds must give at least 2 folds with rows of positive weight, got 1.")
        owners = np.full((len(lines), len(live)), UNUSED, np.int32)
        owners[:, live] = lines
        return _splits(owners, np.repeat(np.arange(len(lines)), lines[0].max() + 1))

    def _draw(self, k: int, units: int, strata: Any, groups: Any, rng: np.random.Generator) -> np.ndarray:
        order = rng.permutation(units) if self.shuffle and not self.systematic else np.arange(units)
        if groups is not None:
            return _assign_groups(k, groups, np.zeros_like(groups) if strata is None else strata, order)
        sizes = [units]
        if strata is not None:
            first = np.unique(strata, return_index=True)[1]
            ranks = np.argsort(np.argsort(first))[_codes(strata)]  # classes in order of appearance, as scikit-learn
            order, sizes = order[np.argsort(ranks[order], kind="stable")], np.bincount(ranks)
        in_turn, line = np.arange(units) % k, np.empty(units, np.int32)
        runs = np.split(in_turn, np.cumsum(sizes)[:-1])
        line[order] = in_turn if self.systematic else np.concatenate([np.sort(run) for run in runs])
        return line


def _codes(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _assign_groups(k: int, groups: np.ndarray, strata: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Each group in turn joins the fold that has least of its classes, or of those the smallest."""
    shares = np.zeros((len(order), strata.max() + 1))
    np.add.at(shares, (groups, strata), 1 / np.bincount(strata)[strata])
    filled, fold = np.zeros((k, shares.shape[1])), np.empty(len(order), np.int32)
    for group in order:
        fold[group] = np.lexsort((filled.sum(axis=1), filled @ shares[group]))[0]
        filled[fold[group]] += shares[group]
    return fold[groups]


def _given(folds: Any, live: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    numbers = read_vector(folds, "folds", len(live))
    if numbers.dtype != object and (wrong := (numbers < 0) | (numbers % 1 != 0)).any():
        row = np.argmax(wrong)
        raise ValueError(f"folds must hold whole numbers >= 0, but row {row} holds {numbers[row]:g}.")
    line = _codes(numbers[live])
    if groups is not None and len(np.unique(groups * (line.max() + 1) + line)) > groups.max() + 1:
        raise ValueError("folds puts rows of one of the groups into different folds. Give a number for folds.")
    return line


def _as_pairs(folds: Any) -> Iterable[Any] | None:
    """The `(train, test)` pairs, if `folds` holds some or is one."""
    if isinstance(folds, Iterator) or getattr(folds, "ndim", 0) == 3:
        return folds
    if not isinstance(folds, list | tuple) or not folds or not all(map(_is_sequence, folds)):
        return None
    if all(len(entry) == 1 and not _is_sequence(next(iter(entry))) for entry in folds) and len(folds) != 2:
        return None  # a column of fold numbers
    return folds if any(map(_is_sequence, folds[0])) else [folds]


def _is_sequence(thing: Any) -> bool:
    return hasattr(thing, "__len__") and not isinstance(thing, str) and getattr(thing, "ndim", 1) > 0


def _times_listed(rows: Any, n: int, fold: int) -> np.ndarray:
    rows = np.asarray(rows)
    is_mask = rows.dtype == bool and rows.shape == (n,)
    if not (
        is_mask or not rows.size or (rows.dtype.kind in "iu" and rows.ndim == 1 and -n <= rows.min() <= rows.max() < n)
    ):
        raise ValueError(
            f"Split {fold} of folds must list rows by their positions 0..{n - 1}, or by a mask of length {n}. "
            "A frame's index labels are not positions."
        )
    return rows.astype(int) if is_mask else np.bincount(rows.astype(int).ravel() % n, minlength=n)


def _from_pairs(pairs: Iterable[Any], live: np.ndarray) -> Splits:
    """Consecutive splits share a line for as long as they are parts of one partition."""
    always = np.iinfo(np.int32).max
    lines: list[np.ndarray] = []
    layout: list[int] = []
    for fold, pair in enumerate(pairs):
        if not _is_sequence(pair) or len(pair) != 2:
            raise ValueError(f"Split {fold} of folds must be a pair (train, test).")
        train, test = (_times_listed(rows, len(live), fold) * live for rows in pair)
        if (train + test).max() > 1 or not train.any() or not test.any():
            raise ValueError(
                f"Split {fold} of folds must have training and test rows of positive weight, and no row twice."
            )
        used = train + test > 0
        if not lines or (used != (lines[-1] != UNUSED)).any() or (lines[-1][test > 0] != always).any():
            lines.append(np.where(used, always, UNUSED).astype(np.int32))
        lines[-1][test > 0] = fold
        layout.append(len(lines) - 1)
    if not layout:
        raise ValueError("folds gave no (train, test) pair. A generator can be used only once: make it a list.")
    return _splits(np.minimum(np.array(lines, np.int32), len(layout)), np.array(layout))


def _splits(owners: np.ndarray, layout: np.ndarray) -> Splits:
    count = len(layout)
    places = np.flatnonzero((owners != UNUSED) & (owners < count))
    fold = owners.ravel()[places].astype(np.min_scalar_type(count))  # short integers sort by radix
    sizes = np.bincount(fold)
    held = np.full((count, sizes.max()), UNUSED, np.int32)
    held[np.arange(sizes.max()) < sizes[:, None]] = places[np.argsort(fold, kind="stable")] % owners.shape[1]
    return Splits(owners, layout.astype(np.int32), held)
