"""The bias and variance of a small tanh network against its width, after short and long training."""

from gallery import log_axis, options, picture

import jaxsl as sl

run = options(__doc__)
widths, steps, replicates = ([2], [2, 4], 64) if run.tiny else ([1, 2, 4, 8, 16, 48], [500, 3000], 128)

study = sl.bias_variance(
    sl.MLP(), sl.problems.sine(25), grid={"max_steps": steps, "hidden": widths}, replicates=replicates
)
print(study)

with picture(run.folder / "network_width.png", 2) as axes:
    for i, ax in enumerate(axes):
        for name, term, color in ("bias²", "bias2", "#0072B2"), ("variance", "variance", "#E69F00"):
            spread = 2 * getattr(study.stderr, term)[i]
            ax.errorbar(widths, getattr(study, term)[i], spread, marker="o", color=color, label=name)
        log_axis(ax, "hidden units", widths)
        ax.set(ylim=(0, 0.2), title=f"{steps[i]:,} steps of Adam")
    axes[0].set_ylabel("squared loss (± 2 standard errors)")
