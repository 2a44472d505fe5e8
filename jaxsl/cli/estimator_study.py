"""`jaxsl estimator-study`."""

import jaxsl as sl
from jaxsl.cli.grid import parse_grid
from jaxsl.cli.models import Models
from jaxsl.cli.options import (
    DataOptions,
    EstimatorOptions,
    ModelOptions,
    Out,
    OutputOptions,
    ReplicateOptions,
    RunOptions,
    SourceOptions,
)
from jaxsl.cli.output import checked_outputs, report
from jaxsl.cli.sources import build_source, has_classes


def estimator_study(
    data: DataOptions,
    sampling: SourceOptions,
    modelling: ModelOptions,
    estimating: EstimatorOptions,
    repeats: ReplicateOptions,
    run: RunOptions,
    output: OutputOptions,
    out: Out = None,
) -> None:
    """Measure each coefficient's bias, variance and coverage.

    The model is fitted to many training sets, simulated by --problem or resampled from FILE.

    \b
    Do the intervals of least squares cover when the inputs are correlated?
      jaxsl estimator-study --problem linear --coef 1,0.5,0 --correlation 0.8 --n-train 30

    \b
    And after choosing the best subset, as a table for a paper:
      jaxsl estimator-study --problem linear --coef 1,0.3,0,0 --model subset --grid size=1..4 --latex coverage.tex

    \b
    How fast does the bias of logistic regression fade?
      jaxsl estimator-study --problem logistic --model logistic --grid n_train=50,100,400 --plot bias.png
    """
    grid = parse_grid(modelling.grid)
    models = Models(modelling, data, grid, has_classes(sampling))
    arguments = estimating.arguments() | repeats.arguments(out) | run.arguments()
    if data.file and estimating.truth is None:
        raise ValueError("A file has no known coefficients. Give those to compare with, as in --truth 1,0.5,0.")
    with checked_outputs(output, [data.file, sampling.test_file], checkpoint=repeats.checkpoint, out=out):
        source, rows = build_source(data, sampling, grid, models.classify)
        report(sl.estimator_study(models.build(rows), source, grid=grid, **arguments), output, out)
