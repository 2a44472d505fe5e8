import jax
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

from jaxsl.runtime.rewriting import rewritten_for

DRAWS = {
    "32 bits": lambda key: jax.random.bits(key, (70, 99), np.uint32),
    "uniform": lambda key: jax.random.uniform(key, (70, 99)),
    "split": lambda key: jax.random.key_data(jax.random.split(key, (70, 99))),
}


@pytest.mark.parametrize("is_x64", [True, False])
@pytest.mark.parametrize("name", DRAWS)
def test_rewritten_draws_have_jaxs_bits(name, is_x64):
    with jax.enable_x64(is_x64):
        keys, draw = jax.random.split(jax.random.key(7), 3), jax.vmap(DRAWS[name])
        rewritten = jax.jit(rewritten_for("cpu", draw))
        assert "shift_left" in str(rewritten.trace(keys).jaxpr)
        assert_array_equal(rewritten(keys), draw(keys))


def test_the_rewritten_erf_inv_is_scipys_out_to_the_last_float(x64):
    x = np.concatenate([np.linspace(0, 1, 3000), 1 - np.geomspace(1e-3, 1e-16, 300), [1e-300, 2, np.nan]])
    x, rewritten = np.stack([x, -x]), jax.jit(rewritten_for("cpu", jax.lax.erf_inv))
    assert "bitcast" in str(rewritten.trace(x).jaxpr)
    assert_allclose(rewritten(x), scipy.special.erfinv(x), rtol=2e-14)
