"""A random forest's variance falls as its members' diversity grows (Wood and others, 2023)."""

import numpy as np
from gallery import log_axis, options, picture

import jaxsl as sl

run = options(__doc__)
rows, members, replicates = (20, [1, 2, 4], 128) if run.tiny else (100, [1, 2, 4, 8, 16, 32], 64)

forests = {
    "Bagged trees: all 10 inputs at each split": sl.Bagging(sl.Tree()),
    "Random forest: 3 inputs at each split": sl.Bagging(sl.Tree(max_features=3)),
}
source = sl.problems.friedman1(rows, n_test=50 if run.tiny else 300)
studies = [
    sl.bias_variance(model, source, grid={"members": members}, replicates=replicates) for model in forests.values()
]

with picture(run.folder / "forest_diversity.png", 2) as axes:
    for ax, name, study in zip(axes, forests, studies, strict=True):
        print(name, study, study.details, study.details_stderr, sep="\n")
        study.plot(terms=["bias2", "variance", "diversity", "member_variance"], ax=ax)
        # Given the training set, the members are independent, so diversity is proportional to 1 - 1/members.
        share = 1 - 1 / np.array(members)
        ax.plot(members, share / share[-1] * study.details["diversity"][-1], "k+", ms=9, label="∝ 1 - 1/members")
        log_axis(ax, "members", members)
        ax.set(title=name, yscale="linear", ylim=(0, 22))
        ax.legend(frameon=False, fontsize=9, ncols=3, loc="upper center")
