"""What a study's table marks and advises agrees with its own numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier

import jaxsl as sl
from jaxsl.plan.grid import Axis
from jaxsl.studies.variance.remedies import Evidence, allowed, penalised

LINE = sl.LinearRegression(intercept=False)
WIDE = sl.problems.linear(n_train=20, n_features=40, n_test=30)
NOISE = sl.Simulated(lambda x: 0 * x[:, 0], lambda key, n: jnp.zeros((n, 1)), 1.0, n_train=8, x_test=[0.0])
ALL = ["rows", "simplicity", "penalty"]


class ShrunkMean(sl.Model):
    """Its variance is `n / (n + l2)^2` times the noise's. Its bias is `offset + degree`."""

    l2: float = 0.0
    offset: float = 0.0
    degree: float = 0.0

    def train(self, key, x, y, weights=None):
        return y.sum() / (len(y) + self.l2) + self.offset + self.degree, None

    def apply(self, params, x):
        return jnp.full(len(x), params)


def reloaded(study, folder):
    study.save(folder / "study.npz")
    return sl.load(folder / "study.npz")


def marks(study):
    """The number of cells marked best in the table, and in the plot."""
    stars = [line for ax in study.plot().axes for line in ax.lines if line.get_label() == "best"]
    return sum("best" in mark for mark in study.table().columns[""]), sum(len(line.get_xdata()) for line in stars)


@pytest.fixture(scope="module")
def rising():
    """With p = 40 and unit signal and noise, variance is n/p (1 - n/p) + n / (p - n - 1): 1.3 and then 3.5."""
    return sl.bias_variance(LINE, WIDE, grid={"n_train": [20, 30]}, replicates=128)


@pytest.mark.slow
def test_no_cell_is_marked_best_where_there_was_no_choice(rising, tmp_path):
    assert rising.best == [{"n_train": 20}, {"n_train": 30}]
    assert marks(rising) == marks(reloaded(rising, tmp_path)) == (0, 0)
    sources = {"one": NOISE, "other": NOISE}
    assert marks(sl.bias_variance({"only": ShrunkMean()}, sources, grid={"l2": [1.0]}, replicates=128)) == (0, 0)
    assert marks(sl.bias_variance(ShrunkMean(), sources, grid={"l2": [1.0, 2.0]}, replicates=128)) == (2, 2)


def test_more_rows_are_not_advised_above_a_variance_that_rises(rising, tmp_path):
    assert rising.variance[1] > 2 * rising.variance[0]
    assert "A simpler model or a larger penalty lowers it. In this study it is least at n_train = 20." in rising.reading
    assert "rows" not in rising.reading
    (note,) = [note for note in rising.notes if note.startswith("rank_deficient")]
    assert "rows" not in note
    assert reloaded(rising, tmp_path).reading == rising.reading


def test_remedies_that_the_cells_bear_out_are_advised():
    study = sl.bias_variance(ShrunkMean(), NOISE, grid={"n_train": [32, 8], "l2": [0.0, 1.0]}, replicates=128)
    assert study.reading.endswith("More rows, a simpler model or a larger penalty lower it.")


@pytest.mark.slow
def test_more_rows_are_not_advised_for_a_heavy_tail_that_they_brought():
    study = sl.bias_variance(LINE, WIDE, grid={"n_train": [20, 40]}, replicates=128)  # infinite variance at n = p
    (note,) = [note for note in study.notes if "heavy-tailed" in note]
    assert note.endswith("A penalty or a simpler model can tame it.")


@pytest.mark.slow
def test_a_simpler_model_is_not_advised_past_the_peak_of_double_descent():
    model, source = sl.LinearRegression(sl.RandomFeatures(3)), sl.problems.linear(20, 5, n_test=30)
    study = sl.bias_variance(model, source, grid={"count": [24, 100]}, replicates=128)
    assert study.variance[0] > study.variance[1]
    assert "overfitting" in study.reading and "simpler" not in str(study)


@pytest.mark.slow
def test_many_neighbours_are_not_said_to_overfit(tmp_path):
    # The more neighbours, the more a vote follows the training set's majority class, which varies.
    source = sl.SimulatedClasses(
        lambda x: jnp.eye(2)[(x[:, 0] > 0.5).astype(int)], lambda key, n: jax.random.uniform(key, (n, 2)), 80, n_test=50
    )
    study = sl.bias_variance(KNeighborsClassifier(), source, grid={"n_neighbors": [25, 51, 71]}, replicates=64)
    assert (np.diff(study.variance) > 0).all() and (np.diff(study.train_error) > 0).all()
    for result in study, reloaded(study, tmp_path):
        assert "overfits" not in result.diagnosis[1:]
        assert "simpler" not in result.reading


def test_flexibility_is_not_advised_above_a_bias_that_rises():
    worse, better = (
        sl.bias_variance(ShrunkMean(l2=1.0, offset=offset), NOISE, grid={"degree": [0, 1]}, replicates=128)
        for offset in (2.0, -3.0)
    )
    assert "underfitting" in worse.reading and "Flexibility" not in worse.reading
    assert "Flexibility or a smaller penalty lowers it." in better.reading


def test_a_cell_does_not_underfit_if_less_bias_brought_more_error():
    study = sl.bias_variance(sl.LinearRegression(), WIDE, grid={"l2": [1.0, 30.0, 1e3]}, replicates=128)
    assert study.best == {"l2": 30.0} and study.bias2[1] > 2 * study.variance[1] and study.bias2[0] < study.bias2[1]
    assert study.diagnosis[1:].tolist() == ["", "underfits"]


def test_a_smaller_penalty_is_not_advised_where_a_larger_one_lowers_the_error():
    # With s = 8 / (8 + l2), bias2 is (1 + (1 - s) / 20)^2 and variance is s^2 / 8. Their sum is least at s = 0.41.
    source = sl.Simulated(lambda x: 0 * x[:, 0] + 0.05, NOISE.inputs, 1.0, n_train=8, x_test=[0.0])
    study = sl.bias_variance(ShrunkMean(offset=-1.0), source, grid={"l2": [0.1, 2.0, 8.0]}, replicates=4096)
    assert (np.diff(study.bias2) > 0).all() and (np.diff(study.error) < 0).all()
    assert study.diagnosis.tolist() == ["underfits", "", ""]
    assert "penalty" not in study.reading


@pytest.mark.parametrize("l2", [0.0, 0.1])
def test_a_smaller_penalty_is_advised_only_if_there_is_one(l2, tmp_path):
    study = sl.bias_variance(sl.LinearRegression(sl.Polynomial(1), l2=l2), sl.problems.sine(), replicates=128)
    remedies = "Flexibility or a smaller penalty" if l2 else "Flexibility"
    assert study.reading == f"Bias dominates (underfitting). {remedies} lowers it."
    assert reloaded(study, tmp_path).reading == study.reading


def test_a_cell_has_the_penalty_of_its_own_model_unless_the_grid_sets_it():
    models = Axis("model", ["plain", "ridge", "other"], False)
    settings = {"model.plain.l2": "0.0", "model.ridge.l2": "2.0"}
    assert penalised([models], settings).tolist() == [False, True, False]
    swept = penalised([models, Axis("l2", [0, 1.0], False)], settings)
    assert swept.tolist() == [[False, True], [False, True], [False, False]]


@pytest.mark.parametrize(
    ("axis", "variance", "marked", "expected"),
    [
        (Axis("l2", [10, 0.1, 1], False), [1, 3, 2], [1], ALL),
        (Axis("model.l2", [0.1, 1, 10], False), [1, 3, 2], [0], ["rows"]),
        (Axis("shrinkage", [0, 0.5], False), [2, 2.01], [1], ["rows"]),
        (Axis("hidden", [2, 20, 200], False), [1, 9, 2], [1], ALL),
        (Axis("hidden", [2, 20, 200], False), [1, 9, 2], [1, 2], ["rows", "penalty"]),
        (Axis("hidden", ["(2, 2)", "(9, 9)"], False), [1, 2], [1], ["rows"]),
        (Axis("n_train", [20, 40, 80], True), [1, 9, 0.5], [0], ["simplicity", "penalty"]),
        (Axis("n_train", [20, 40, 80], True), [np.nan, 9, 0.5], [1, 2], ALL),
        (Axis("source", ["small", "large"], True), [1, 2], [1], ["simplicity", "penalty"]),
        (Axis("noise_sd", [1, 2], True), [1, 4], [1], ALL),
        (Axis("unheard_of", [1, 2], False), [1, 2], [1], ["rows"]),
    ],
)
def test_a_remedy_is_judged_by_the_cells_that_tried_it(axis, variance, marked, expected):
    values = np.array(variance, dtype=float)
    evidence = Evidence([axis], values, stderr=np.full(len(values), 0.1), error=values + 1)
    assert allowed(ALL, evidence, np.isin(np.arange(len(values)), marked)) == expected


def test_a_model_that_has_no_penalty_is_not_told_to_raise_it():
    reading = sl.bias_variance(sl.NearestNeighbors(1), sl.problems.sine(), replicates=100).reading
    assert reading == "Variance dominates (overfitting). More rows or a simpler model lower it."
