"""Learning curves of naive Bayes and logistic regression, on Gaussian classes whose inputs are correlated."""

import jax
import jax.numpy as jnp
import numpy as np
from gallery import log_axis, options, picture

import jaxsl as sl

run = options(__doc__)
inputs, sizes, replicates = (2, [20], 64) if run.tiny else (16, [16, 32, 64, 128, 256, 512], 512)


class FirstRows(sl.Source):
    """Gives weight to the first `rows` of a problem, half from each class. One compilation then serves every size."""

    problem: sl.Source
    rows: float = 2.0

    @property
    def classes(self) -> tuple | None:
        return self.problem.classes

    def sample(self, input_key: jax.Array, label_key: jax.Array) -> tuple:
        x, y, _ = self.problem.sample(input_key, label_key)
        return x, y, jnp.where(y == 1, jnp.cumsum(y), jnp.cumsum(1 - y)) <= self.rows / 2

    def test_set(self, key: jax.Array) -> sl.TestSet:
        return self.problem.test_set(key)


means = [np.zeros(inputs), np.linspace(0.3, 1.3, inputs)]
covariance = 0.8 * np.eye(inputs) + 0.2
source = sl.problems.gaussian_classes(means, covariance, n_train=max(sizes), stratify=True)
models = {"naive Bayes": sl.NaiveBayes(), "logistic regression": sl.LogisticRegression(l2=0.01)}
study = sl.bias_variance(models, FirstRows(source), grid={"rows": sizes}, replicates=replicates)
floor = sl.bayes_error(source).value
print(study, f"Bayes error: {floor:.4f}", sep="\n")

# The test points have a Bayes error of their own, which is the study's noise. The excess over it is more precise.
with picture(run.folder / "generative_discriminative.png", 2) as (left, right):
    for i, (name, color) in enumerate(zip(models, ["#0072B2", "#E69F00"], strict=True)):
        left.plot(sizes, floor + study.error[i] - study.noise[i], "o-", color=color, label=name)
        right.plot(sizes, study.bias2[i], "o--", color=color, label=f"{name}: bias")
        right.plot(sizes, study.variance[i], "o-", color=color, label=f"{name}: variance")
    left.axhline(floor, color="grey", linestyle=":", label="Bayes error")
    for ax in left, right:
        log_axis(ax, "training rows", sizes)
    left.set(ylabel="error rate", title=f"{inputs} inputs with correlation 0.2")
    right.set(title="The excess over the Bayes error")
