"""Sorting salmon from sea bass: one feature against two, unequal costs, and the option to reject."""

import numpy as np
from gallery import options, picture

import jaxsl as sl

run = options(__doc__)
COSTS = np.array([[0, 1], [5, 0]])  # sea bass sold as salmon costs five times the reverse
COLORS = "#D55E00", "#0072B2"

fish = sl.problems.fish(n_train=300)
train = sl.replay(fish, 0)
test = sl.replay(sl.problems.fish(n_train=300 if run.tiny else 200_000), 1)

cuts = [sl.decision.best_threshold(column, train.y) for column in train.x.T]
fit = sl.fit(sl.QDA(), train.x, train.y)
proba = fit.predict_proba(test.x)
rules = {
    f"{name} alone": np.where(column <= cut.value, cut.below, cut.above)
    for name, column, cut in zip(["lightness", "width"], test.x.T, cuts, strict=True)
} | {"both": sl.decide(proba), "both, heeding costs": sl.decide(proba, COSTS)}
for name, decided in rules.items():
    print(f"{name}: error {np.mean(decided != test.y):.4f}, cost {COSTS[test.y, decided].mean():.4f}")
decided = sl.decide(proba, reject_cost=0.2)
kept = decided < 2
print(
    f"rejecting at cost 0.2: {np.mean(~kept):.4f} rejected, error {np.mean((decided != test.y)[kept]):.4f} on the rest"
)
if not run.tiny:
    print(
        f"best possible: error {sl.bayes_error(fish).value:.4f}, cost {sl.decision.bayes_risk(fish, COSTS).value:.4f}"
    )

with picture(run.folder / "sorting_fish.png", 3) as (one, two, reject):
    for k, name in enumerate(fish.classes):
        one.hist(train.x[train.y == k, 0], np.arange(0, 11, 0.5), color=COLORS[k], alpha=0.5, label=name)
        two.plot(*train.x[train.y == k].T, ".", color=COLORS[k], alpha=0.6)
    one.axvline(cuts[0].value, color="black", label="best threshold")
    one.set(xlabel="lightness", ylabel="fish", title="One feature")

    mesh = np.meshgrid(np.linspace(0, 11, 100), np.linspace(12, 23, 100))
    bass = fit.predict_proba(np.column_stack([axis.ravel() for axis in mesh]))[:, 1].reshape(100, 100)
    for name, level, style in ("equal costs", 1 / 2, "-"), ("costs 5 to 1", 1 / 6, "--"):
        two.contour(*mesh, bass, [level], colors="black", linestyles=style)
        two.plot([], [], style, color="black", label=name)
    two.set(xlabel="lightness", ylabel="width", title="Two features")

    _, rejected, error = sl.decision.rejection_curve(proba, test.y)
    reject.plot(rejected[rejected < 0.9], error[rejected < 0.9], color="black")
    reject.plot(np.mean(~kept), np.mean((decided != test.y)[kept]), "o", color=COLORS[0], label="rejection costs 0.2")
    reject.set(xlabel="share rejected", ylabel="error on the rest", title="The reject option")
