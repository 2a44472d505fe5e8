"""Replicate numbers as a program receives them: a row for each group, filled up with `NO_REPLICATE`.

The first job of a chain gets a whole share, which three numbers per group describe, so the device writes the rows out
itself. A fallback gets a list of the few replicates that were declined.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import UInt32

from jaxsl.engine.job import NO_REPLICATE
from jaxsl.engine.record import Share
from jaxsl.engine.tallies import GROUPS


class Evenly(NamedTuple):
    """Each group has `length` replicates, `step` apart."""

    first: UInt32[Any, " groups"]
    step: UInt32[Any, " groups"]
    length: UInt32[Any, " groups"]

    @staticmethod
    def of(share: Share, n_groups: int) -> "Evenly":
        """Rows past `GROUPS` are empty. They only fill up the last slice of the groups."""
        groups, places = np.arange(n_groups), share.places
        first_place = places.start + (groups - places.start) % GROUPS
        length = np.where(groups < GROUPS, -((first_place - places.stop) // GROUPS), 0)
        fields = share.number_at(first_place), np.full(n_groups, GROUPS * share.shards), np.maximum(length, 0)
        return Evenly(*(field.astype(np.uint32) for field in fields))

    @staticmethod
    def shapes(n_groups: int, _width: int) -> "Evenly":
        """A stand-in to trace with."""
        return Evenly(*[jax.ShapeDtypeStruct((n_groups,), np.uint32)] * 3)

    @property
    def longest(self) -> int:
        return int(self.length.max())

    def window(self, start: int, width: int) -> "Evenly":
        """The `width` places of each row from `start` on."""
        length = np.clip(self.length.astype(np.int64) - start, 0, width).astype(np.uint32)
        return Evenly(self.first + np.uint32(start) * self.step, self.step, length)

    def columns(self, start: Any, width: int) -> UInt32[Any, "groups width"]:
        """The same places written out, on the host or on the device."""
        xp = self.first.__array_namespace__()
        places = (start + xp.arange(width, dtype=np.int32)).astype(np.uint32)[None]
        numbers = self.first[:, None] + places * self.step[:, None]
        return xp.where(places < self.length[:, None], numbers, np.uint32(NO_REPLICATE))

    def at(self, groups: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The numbers at these rows and places."""
        return self.first[groups] + places.astype(np.uint32) * self.step[groups]


class Listed(NamedTuple):
    """Each group's replicates, written out. The methods are those of `Evenly`."""

    table: UInt32[Any, "groups places"]

    @staticmethod
    def of(numbers: np.ndarray, n_groups: int) -> "Listed":
        group = (numbers % GROUPS).astype(np.uint8)
        lengths = np.bincount(group, minlength=n_groups)
        table = np.full((n_groups, lengths.max()), NO_REPLICATE, np.uint32)
        table[np.arange(lengths.max()) < lengths[:, None]] = numbers[np.argsort(group, kind="stable")]
        return Listed(table)

    @staticmethod
    def shapes(n_groups: int, width: int) -> "Listed":
        return Listed(jax.ShapeDtypeStruct((n_groups, width), np.uint32))

    @property
    def longest(self) -> int:
        return int((self.table != NO_REPLICATE).sum(axis=1).max())

    def window(self, start: int, width: int) -> "Listed":
        part = self.table[:, start : start + width]
        return Listed(np.pad(part, ((0, 0), (0, width - part.shape[1])), constant_values=NO_REPLICATE))

    def columns(self, start: Any, width: int) -> UInt32[Any, "groups width"]:
        if isinstance(self.table, np.ndarray):
            return self.table[:, start : start + width]
        return jax.lax.dynamic_slice_in_dim(self.table, start, width, axis=1)

    def at(self, groups: np.ndarray, places: np.ndarray) -> np.ndarray:
        return self.table[groups, places]


Numbers = Evenly | Listed
