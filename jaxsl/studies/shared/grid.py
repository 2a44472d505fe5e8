"""Expands dicts of models and sources, and a grid over their fields, into the cells of a study."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from jaxsl.core.copies import Copies
from jaxsl.core.trees import own_method
from jaxsl.models.traits import ADDED_LATER
from jaxsl.studies.shared.constructors import with_field

MAX_CELLS = 100_000

Path = tuple[str, ...]


class Axis(NamedTuple):
    name: str
    values: list[Any]
    varies_source: bool


class Grid:
    """Every one of `sources` meets every one of `models`.

    `source_index` and `model_index` have one axis per entry of `axes`, and say which pair a cell is. A model of a
    dict that lacks one of the grid's keys is fitted once, and repeated along that axis. The cells hold copies of
    the user's arrays.
    """

    def __init__(self, models: Any, sources: Any, grid: Mapping[str, Any] | None) -> None:
        if grid is not None and not isinstance(grid, Mapping):
            raise ValueError(
                f"grid must be a dict from field names to values, such as {{'l2': [0.1, 1]}}, got {grid!r}."
            )
        self._copies = Copies()
        named = {
            side: {name: self._copies.of(one, is_data=side == "source") for name, one in _named(things, side).items()}
            for side, things in (("source", sources), ("model", models))
        }
        given = {"source": sources, "model": models}
        self.axes = [
            Axis(side, list(named[side]), side == "source") for side in named if isinstance(given[side], Mapping)
        ]
        sizes = [len(axis.values) for axis in self.axes] + [_size(key, values) for key, values in (grid or {}).items()]
        if math.prod(sizes) > MAX_CELLS:
            raise ValueError(
                f"The grid has {math.prod(sizes):,} cells, and the limit is {MAX_CELLS:,}. Use fewer values."
            )
        paths = {key: _resolve(key, named) for key in grid or {}}
        for key, values in (grid or {}).items():
            varies_source = next(iter(paths[key]))[0] == "source"
            self.axes.append(Axis(key, self._copies.of(_listed(values), is_data=varies_source), varies_source))
        self.given = given | {"grid": {key: _listed(values) for key, values in (grid or {}).items()}}
        self.sources, self.source_index = self._expand("source", named["source"], paths)
        self.models, self.model_index = self._expand("model", named["model"], paths)

    def check_unchanged(self) -> None:
        """Before drawing from a source again, long after the study. A large X is not copied."""
        self._copies.check_unchanged("the study was run", "Run the study on a copy of it")

    def labelled_axes(self) -> list[list[Any]]:
        """The axes as JSON."""
        return [[axis.name, [label(value) for value in axis.values], axis.varies_source] for axis in self.axes]

    def _expand(
        self, side: str, bases: dict[Any, Any], paths: dict[str, dict[Any, Path]]
    ) -> tuple[list[Any], np.ndarray]:
        shape = [len(axis.values) for axis in self.axes]
        cells, index = [], np.zeros(shape, dtype=int)
        leading = next((i for i, axis in enumerate(self.axes) if axis.name == side and side not in paths), None)
        for position, (name, base) in enumerate(bases.items()):
            swept = [
                (i, paths[axis.name][side, name])
                for i, axis in enumerate(self.axes)
                if (side, name) in paths.get(axis.name, {})
            ]
            if len({path for _, path in swept}) < len(swept):
                raise ValueError(f"Two of the grid's keys {list(paths)} name the same field. Keep one.")
            swept.sort(key=lambda entry: len(entry[1]))  # a part is replaced before its own fields are set
            all_paths = [path for _, path in swept]
            for choice in itertools.product(*(range(shape[i]) for i, _ in swept)):
                cell, place = base, [position if i == leading else slice(None) for i in range(len(shape))]
                for (i, path), j in zip(swept, choice, strict=True):
                    cell, place[i] = _set(cell, path, self.axes[i].values[j], all_paths), j
                index[tuple(place)] = len(cells)
                cells.append(cell)
        return cells, index


def _named(things: Any, side: str) -> dict[Any, Any]:
    if isinstance(things, list | tuple) or (isinstance(things, Mapping) and not things):
        raise ValueError(f"{side} must be one {side}, or a dict of them by name with at least one entry.")
    return dict(things) if isinstance(things, Mapping) else {None: things}


def _size(key: Any, values: Any) -> int:
    sized = hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
    if not isinstance(key, str) or isinstance(values, str | Mapping | set) or not sized or not len(values):
        raise ValueError(f"grid[{key!r}] must be a list, range or array with at least one value, got {values!r}.")
    return len(values)


def _listed(values: Any) -> list[Any]:
    return [np.asarray(value).item() if eqx.is_array(value) and not value.ndim else value for value in values]


def fields_of(thing: Any) -> Iterator[tuple[Path, Any]]:
    """The path and value of every public field, those of nested modules included."""
    for name, value in _own_fields(thing).items():
        yield (name,), value
        yield from (((name, *path), inner) for path, inner in fields_of(value))


class _Field(NamedTuple):
    path: Path
    yields: bool
    """Whether a bare key passes it over for any other of its name. Studies that were written without it then stay."""
    is_tuned: bool = False


def _fields(thing: Any) -> Iterator[_Field]:
    """Those that a grid key can name. The models of a `Tuned` are its field `model`."""
    marks = {field.name: field.metadata for field in dataclasses.fields(thing)} if isinstance(thing, eqx.Module) else {}
    for name, value in _own_fields(thing).items():
        yield _Field((name,), ADDED_LATER.keys() <= marks.get(name, {}).keys())
        yield from (field._replace(path=(name, *field.path)) for field in _fields(value))
    if tuned_keys := own_method(thing, "tuned_keys"):
        inner = {("model", *field.path): field.is_tuned for part in thing.parts for field in _fields(part)}
        for path, is_tuned in inner.items():
            yield _Field(path, True, is_tuned or any(_names(key, path) for key in tuned_keys()))


def _names(key: str, path: Path) -> bool:
    return path[-len(wanted := tuple(key.split("."))) :] == wanted


def _own_fields(thing: Any) -> dict[str, Any]:
    if not isinstance(thing, eqx.Module):
        return thing if isinstance(thing, dict) else {}
    names = [field.name for field in dataclasses.fields(thing) if field.repr and field.name[0] != "_"]
    return {name: getattr(thing, name) for name in names}


def _resolve(key: str, named: dict[str, dict[Any, Any]]) -> dict[tuple[str, Any], Path]:
    """The path that `key` names within each model or source that has it."""
    known = [(side, name, field) for side in named for name, base in named[side].items() for field in _fields(base)]
    fields = [(side, name, field) for side, name, field in known if _names(key, (side, *field.path))]
    if not fields:
        hint = " To sweep the degree, give the model basis=Polynomial(1)." if key.endswith("degree") else ""
        names = ", ".join(dict.fromkeys(field.path[-1] for _, _, field in known))
        raise ValueError(f"The grid key {key!r} is not a field of the model or the source, which have: {names}.{hint}")
    if firm := {(side, name) for side, name, field in fields if not field.yields}:
        fields = [
            (side, name, field)
            for side, name, field in fields
            if not field.yields or ("." in key and not field.is_tuned and (side, name) not in firm)
        ]
    if any(field.is_tuned for _, _, field in fields):
        raise ValueError(
            f"The grid key {key!r} would have no effect, because Tuned chooses it. Leave it out of one grid."
        )
    matches = [(side, name, field.path) for side, name, field in fields]
    found = {(side, name): path for side, name, path in matches}
    if len(found) < len(matches) or len({side for side, _ in found}) > 1:
        options = " or ".join(dict.fromkeys(repr(".".join((side, *path))) for side, _, path in matches))
        raise ValueError(f"The grid key {key!r} is ambiguous. Write {options}.")
    return found


def _set(thing: Any, path: Sequence[str], value: Any, all_paths: Sequence[Path]) -> Any:
    """`all_paths` are those within `thing` that the grid sets."""
    name, *rest = path
    if name == "model" and own_method(thing, "tuned_keys"):
        within = [other[1:] for other in all_paths if other[:1] == (name,)]
        has_it = (any(field.path == tuple(rest) for field in _fields(part)) for part in thing.parts)
        parts = (
            _set(part, rest, value, within) if has else part for part, has in zip(thing.parts, has_it, strict=True)
        )
        return thing.with_parts(tuple(parts))
    current = _own_fields(thing).get(name, dataclasses.MISSING)
    if current is dataclasses.MISSING:
        raise ValueError(f"The grid sets {name!r} on {thing!r}, which has no such field. Use a dict of models instead.")
    if rest:
        value = _set(current, rest, value, [other[1:] for other in all_paths if other[:1] == (name,)])
    elif isinstance(current, float | jax.Array) and isinstance(value, Real) and not isinstance(value, bool):
        value = float(value) if np.asarray(current).dtype.kind == "f" else value
    if isinstance(thing, dict):
        return {**thing, name: value}
    return with_field(thing, name, value, swept=[other[0] for other in all_paths if len(other) == 1])


def index_of(axes: Sequence[Axis], setting: Mapping[str, Any]) -> tuple[int, ...]:
    """The cell that `setting` names. An axis with a single value may be left out."""
    names = [axis.name for axis in axes]
    if set(setting) - set(names) or any(len(a.values) > 1 and a.name not in setting for a in axes):
        raise ValueError(f"A cell is a dict with the keys {names}, got {dict(setting)}.")
    return tuple(_position(axis, setting.get(axis.name, axis.values[0])) for axis in axes)


def _position(axis: Axis, wanted: Any) -> int:
    def matches(value: Any) -> bool:
        numbers = isinstance(value, Real) and isinstance(wanted, Real)
        return value is wanted or (math.isclose(value, wanted) if numbers else label(value) == label(wanted))

    if found := [position for position, value in enumerate(axis.values) if matches(value)]:
        # Two lambdas have one label, and so may two modules that differ in an array.
        return next((position for position in found if eqx.tree_equal(axis.values[position], wanted)), found[0])
    raise ValueError(f"{axis.name} has no value {wanted!r}. It has {', '.join(map(str, map(label, axis.values)))}.")


def label(value: Any) -> Any:
    """A grid value as a number, a flag or one line of text."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return getattr(value, "__name__", None) or " ".join(repr(value).split()).replace("( ", "(").replace(" )", ")")


def least(error: np.ndarray, avoid: np.ndarray, axes: Sequence[Axis]) -> list[tuple[int, ...]]:
    """For each setting of the source, the first cell of least error, outside `avoid` unless nothing else is left."""
    best = []
    for fixed in itertools.product(*(range(len(a.values)) if a.varies_source else [slice(None)] for a in axes)):
        candidates = np.zeros(error.shape, dtype=bool)
        candidates[fixed] = True
        candidates &= ~np.isnan(error)
        cells = np.flatnonzero(candidates & ~avoid if (candidates & ~avoid).any() else candidates)
        if len(cells):
            best.append(tuple(map(int, np.unravel_index(cells[np.argmin(error.flat[cells])], error.shape))))
    return best
