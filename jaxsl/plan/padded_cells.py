"""Pads the cells of sources that differ only in size, bucket by bucket, so that they share programs."""

from collections.abc import Sequence

import numpy as np

from jaxsl.plan import probes
from jaxsl.plan.cells import Cell
from jaxsl.plan.groups import count_programs
from jaxsl.plan.jobs import ForEachSet
from jaxsl.plan.padding import SECONDS_TO_COMPILE, buckets, seconds_per_row, takes_padded_columns, takes_padded_rows
from jaxsl.runtime.pytrees import alike
from jaxsl.sources.padded import Size, common_draw, own_part, size_of


def padded_cells(family: Sequence[list[Cell]], replicates: int) -> list[list[Cell]]:
    """The same cells, by source and then by model, with padded surveys and draws where that saves time."""
    result = [list(cells) for cells in family]
    if len(family) == 1:
        return result
    sizes = [size_of(cells[0].source) for cells in family]
    least, most = min(size.rows for size in sizes), max(size.rows for size in sizes)
    rows_vary, columns_vary = least < most, len({size.columns for size in sizes}) > 1

    def takes_rows(cell: Cell) -> bool:
        return takes_padded_rows(cell.model, least, most)

    def takes_columns(cell: Cell) -> bool:
        return cell.survey.extra != "coefficients" and takes_padded_columns(cell.model)

    # Whether each model takes rows, and columns, of padding. Those that take the same kinds share their draws.
    kinds = [(rows_vary and takes_rows(cell), columns_vary and takes_columns(cell)) for cell in family[0]]
    for kind in set(kinds) - {(False, False)}:
        chosen = [m for m, own in enumerate(kinds) if own == kind]
        for bucket in _buckets([[cells[m] for m in chosen] for cells in family], sizes, *kind, replicates):
            new = _padded([[family[s][m] for m in chosen] for s in bucket], *kind)
            for s, cells in zip(bucket, new, strict=True):
                for m, cell in zip(chosen, cells, strict=True):
                    result[s][m] = cell
    return result


def _buckets(
    family: list[list[Cell]], sizes: list[Size], pads_rows: bool, pads_columns: bool, replicates: int
) -> list[list[int]]:
    """The indices of the sources that share a shape, the largest first."""
    models = [cell.model for cell in family[0]]
    kinds_of_model, allowed = alike(models), SECONDS_TO_COMPILE * count_programs(models)

    def per_row(cells: list[Cell]) -> float:
        n_inputs = cells[0].survey.x.shape[1]
        return sum(len(same) * seconds_per_row(cells[same[0]].model, n_inputs) for same in kinds_of_model)

    seconds = [replicates * size.rows * per_row(cells) for cells, size in zip(family, sizes, strict=True)]

    def may_join(s: int, largest: int) -> bool:
        (rows, columns), (most_rows, most_columns) = sizes[s], sizes[largest]
        fits_rows = rows <= most_rows if pads_rows else rows == most_rows
        fits_columns = columns <= most_columns if pads_columns else columns == most_columns
        return fits_rows and fits_columns and seconds[largest] - seconds[s] < allowed

    largest_first = sorted(range(len(family)), key=sizes.__getitem__, reverse=True)
    return [bucket for bucket in buckets(largest_first, may_join) if len(bucket) > 1]


def _padded(bucket: list[list[Cell]], pads_rows: bool, pads_columns: bool) -> list[list[Cell]]:
    largest = bucket[0][0]
    width, common = largest.survey.x.shape[1], common_draw(largest.source)
    first_draws = () if common is None else (ForEachSet(common, probes.keys_of(largest.functions[:1])),)

    def widened(x: np.ndarray) -> np.ndarray:
        return x if x.shape[1] == width else np.pad(x, ((0, 0), (0, width - x.shape[1])))

    def of_source(cells: list[Cell]) -> list[Cell]:
        source, survey, of_source = cells[0].source, cells[0].survey, cells[0].functions[0]
        draws = *first_draws, ForEachSet(own_part(source, largest.source), probes.keys_of([of_source]))
        survey = survey._replace(
            x=widened(survey.x),
            x_test=widened(survey.x_test),
            padded_rows=largest.survey.n_train if pads_rows else None,
            unpadded_inputs=survey.x.shape[1] if pads_columns else None,
        )
        # A user's model is traced at the padded size, so its program is known by the largest cell's fingerprint.
        return [
            cell._replace(survey=survey, draws=draws, functions=(of_source, model_of_largest.functions[1]))
            for cell, model_of_largest in zip(cells, bucket[0], strict=True)
        ]

    return list(map(of_source, bucket))
