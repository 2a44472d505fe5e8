"""Sorts the cells of a grid into groups that are fitted together, and looks up each group's fitters."""

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsl.base.fitter import FastPath, Fitter, Survey, fast_path_of
from jaxsl.base.model import Model
from jaxsl.learners.compose.fitters import BehindFixedSteps, behind_learnt_steps, shared_steps, taken_apart
from jaxsl.learners.compose.pipeline import Pipeline
from jaxsl.learners.sklearn.fitters import estimator_fitters
from jaxsl.plan.descent import descent_fitters, runs_by_descent, without_limit
from jaxsl.plan.padding import basis_size, padded, padded_by_bucket, without_basis_size
from jaxsl.plan.plain import Plain
from jaxsl.runtime.lazy import LazyList
from jaxsl.runtime.pytrees import alike, grouped, is_traceable, replace, runs_on_host, signature
from jaxsl.runtime.users_code import is_builtin


class CellGroup(NamedTuple):
    """Grid cells that one compiled program fits together."""

    cell_indices: list[int]
    fitters: LazyList[Fitter]
    """Fastest first. The last is plain `train` and `apply`."""


def group_cells(models: Sequence[Model], survey: Survey, fast_paths: bool = True) -> list[CellGroup]:
    """Groups as large as the fast paths can sweep. The cells that none serves are grouped as `vmap` allows."""
    is_pipeline = [type(model) is Pipeline and not runs_on_host(model) for model in models]
    if not any(is_pipeline):
        return _groups(models, survey, fast_paths)
    others = [i for i, flag in enumerate(is_pipeline) if not flag]
    found = [(others, group) for group in _groups([models[i] for i in others], survey, fast_paths)]
    pipelines = [i for i, flag in enumerate(is_pipeline) if flag]
    keys = (shared_steps(models[i], pads=survey.extra != "coefficients") for i in pipelines)
    for indices in grouped(keys, pipelines, most=len(models)):
        found += [(indices, group) for group in _pipeline_groups([models[i] for i in indices], survey, fast_paths)]
    return [CellGroup([indices[i] for i in places], fitters) for indices, (places, fitters) in found]


def _pipeline_groups(family: list[Any], survey: Survey, fast_paths: bool) -> list[CellGroup]:
    """The fitters of the models that they end in, behind the steps that the pipelines share."""
    fixed, learnt, models, inner = taken_apart(family, survey)
    if not learnt.steps:
        groups = _groups(models, inner, fast_paths)
    else:
        groups, whole = [], [replace(learnt, model=model) for model in models]
        # What can be traced through learnt steps is grouped by the last model, and the rest as whole pipelines.
        for indices in grouped(map(_sweep_key, models)):
            members = [whole[i] for i in indices]
            fast = LazyList(
                behind_learnt_steps(members, inner, functools.partial(_fast_fitters, fast_paths=fast_paths))
            )
            if fast:
                plain = _plain_fitter([padded(model, inner) for model in members], inner)
                groups.append(CellGroup(indices, LazyList(itertools.chain(fast, plain))))
        rest = sorted(set(range(len(models))) - {i for group in groups for i in group.cell_indices})
        for places, fitters in _groups([whole[i] for i in rest], inner, fast_paths):
            groups.append(CellGroup([rest[i] for i in places], fitters))
    if not fixed.steps:
        return groups
    wrap = functools.partial(BehindFixedSteps, fixed, inner.x if survey.pooled else None)
    return [CellGroup(indices, LazyList(map(wrap, fitters))) for indices, fitters in groups]


def _groups(models: Sequence[Model], survey: Survey, fast_paths: bool) -> list[CellGroup]:
    groups, unserved, bucketed = [], [], padded_by_bucket(models, survey)
    waiting = grouped(map(_sweep_key, bucketed if survey.unpadded_inputs else models))
    while waiting:
        indices = waiting.pop(0)
        sweeps_size = len({basis_size(models[i]) for i in indices}) > 1  # then the fast path needs no padded basis
        members = [models[i] if sweeps_size else bucketed[i] for i in indices]
        fast = LazyList(_fast_fitters(members, survey, fast_paths))
        if fast:
            groups.append(CellGroup(indices, LazyList(itertools.chain(fast, _plain_fitter(members, survey)))))
        elif len(parts := alike(models, indices)) > 1:  # a fast path may suit the low degrees, though not the highest
            waiting += parts
        else:
            unserved += indices
    for indices in alike(bucketed, sorted(unserved)):
        groups.append(CellGroup(indices, LazyList(_plain_fitter([bucketed[i] for i in indices], survey))))
    return groups


def count_programs(models: Sequence[Model]) -> int:
    """The fewest compiled programs that these models need for one source."""

    def program(model: Any) -> Hashable:
        if type(model) is Pipeline:
            return shared_steps(model), program(model.model)
        return _sweep_key(model)[0] if basis_size(model) is None else without_basis_size(model)

    return len({None if runs_on_host(model) else program(model) for model in models})


def _fast_fitters(models: list[Model], survey: Survey, fast_paths: bool) -> Iterator[Fitter]:
    entry = fast_path_of(models[0])
    if runs_on_host(models[0]):
        yield from estimator_fitters(models, survey)
    elif runs_by_descent(models[0]):
        yield from () if survey.extra else descent_fitters(models, survey)
    elif entry and (fast_paths or entry.for_any_source) and survey.extra in (None, *entry.extras):
        yield from _float32_first(entry, models, survey) if survey.dtype == "float32" else entry.fitters(models, survey)


def _float32_first(entry: FastPath, models: list[Model], survey: Survey) -> Iterator[Fitter]:
    """float32 is asked for to save time. Where it is too coarse for the fastest method, that runs in float64.

    The more careful methods that would do in float32 are many times slower.
    """
    single, double_survey = next(iter(entry.fitters(models, survey)), None), survey._replace(dtype="float64")
    if single and not single.uses_float32:  # it is the first in float64 too, and may have taken long to prepare
        yield single
        yield from (double for double in entry.fitters(models, double_survey) if double.name != single.name)
        return
    doubles = LazyList(entry.fitters(models, double_survey))
    if single and (not doubles or single.name == doubles[0].name):
        yield single
    yield from doubles


def _plain_fitter(models: list[Model], survey: Survey) -> Iterator[Fitter]:
    """A generator, so that the models are stacked only if a training set gets this far."""
    if len(sizes := {basis_size(model) or 0 for model in models}) > 1:
        models = [padded(model, survey, max(sizes)) for model in models]
    yield Plain(models, survey)


def _sweep_key(model: Model) -> tuple[Hashable, Hashable]:
    """What the models of a group have in common: their program, and the numbers that their fast path cannot sweep."""
    if runs_by_descent(model):
        return signature(without_limit(model)), None
    if (entry := fast_path_of(model)) is None:
        return signature(model), None
    paths_and_leaves, structure = jax.tree.flatten_with_path(model)
    program, numbers = [], []
    for path, leaf in paths_and_leaves:
        swept = _is_swept(model, entry, path)
        program.append(None if swept and not is_traceable(leaf) else leaf)
        if is_traceable(leaf) and not swept:
            numbers.append(np.asarray(leaf).tobytes())
    return (structure, signature(program)), tuple(numbers)


def _is_swept(model: Model, entry: FastPath, path: tuple[Any, ...]) -> bool:
    """Not if it is within a part that the user wrote: the `degree` of their own basis may mean anything."""
    if (name := jax.tree_util.keystr(path).lstrip(".")) not in entry.sweeps:
        return False
    owner = functools.reduce(getattr, name.split(".")[:-1], model)
    return owner is model or is_builtin(type(owner))
