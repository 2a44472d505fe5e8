"""What the engine runs, and where each replicate's randomness comes from."""

import abc
import functools
from collections.abc import Hashable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Bool, Key, PRNGKeyArray, PyTree, UInt32

from jaxsl.core.compiled import call_small
from jaxsl.engine.tallies import Tallies

NO_REPLICATE = 2**32 - 1
"""`fold_in` takes 32 bits. The last number pads chunks and seeds what a study draws once; the rest are replicates."""


class Job(eqx.Module):
    """A function of a chunk of replicates, and how to summarise its outputs."""

    users_code: Hashable = eqx.field(default=(), static=True, kw_only=True)
    """Changes when a user's function in the job computes something else, so that the job is compiled again."""

    @abc.abstractmethod
    def __call__(
        self, keys: Key[Array, " chunk"], numbers: UInt32[Array, " chunk"]
    ) -> tuple[PyTree, Bool[Array, " chunk"]]:
        """Outputs with a first axis over replicates, and which replicates are done.

        The engine gives those that are not to the next job of the chain.
        """

    @abc.abstractmethod
    def tally(self, outputs: PyTree, used: Bool[Array, " members"], numbers: UInt32[Array, " members"]) -> Tallies:
        """Summarise some replicates of one group."""

    def keep(self, outputs: PyTree) -> PyTree:
        """The outputs to hand back replicate by replicate."""
        return None

    def fitted_by(self, replicates: int) -> dict[str, int]:
        """How many training sets it has fitted, by the fitter's name, once this many replicates are done."""
        return {}

    def finish(self, tallies: Tallies) -> Tallies:
        """Put the groups' NumPy tallies into the form that all jobs of a chain share."""
        return tallies


def root_key(seed: Any) -> PRNGKeyArray:
    # Threefry's `fold_in` gives the same key whatever the chunk size or sharding. Other generators do not.
    return jax.random.key(seed, impl="threefry2x32")


def replicate_key(seed: Any, number: Any) -> PRNGKeyArray:
    return jax.random.fold_in(root_key(seed), number)


@functools.cache
def stream_probe() -> str:
    draws = call_small(lambda: jax.random.uniform(streams(replicate_key(0, 0))[0], (3,), "float32"))
    return " ".join(f"{draw:.5f}" for draw in draws.tolist())


def streams(key: PRNGKeyArray) -> tuple[PRNGKeyArray, PRNGKeyArray, PRNGKeyArray]:
    """A replicate's separate keys for the inputs, the labels and the learner."""
    inputs, labels, learner = jax.random.split(key, 3)
    return inputs, labels, learner
