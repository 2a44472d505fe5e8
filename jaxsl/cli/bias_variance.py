"""`jaxsl bias-variance`."""

import jaxsl as sl
from jaxsl.cli.grid import parse_grid, swept
from jaxsl.cli.models import Models
from jaxsl.cli.options import (
    DataOptions,
    ModelOptions,
    OutputOptions,
    PlotFits,
    ReplicateOptions,
    RunOptions,
    SourceOptions,
    given,
)
from jaxsl.cli.output import check_outputs, report
from jaxsl.cli.sources import build_source, count_inputs


def bias_variance(
    data: DataOptions,
    sampling: SourceOptions,
    modelling: ModelOptions,
    repeats: ReplicateOptions,
    run: RunOptions,
    output: OutputOptions,
    plot_fits: PlotFits = None,
) -> None:
    """Split a model's error into bias, variance and noise.

    The model is fitted to many training sets, simulated by --problem or resampled from FILE.

    \b
    Which polynomial suits 100 noisy points of a sine?
      jaxsl bias-variance --problem sine --n-train 100 --grid degree=0..9 --plot sine.png

    \b
    How strong should the ridge penalty be, for each size of training set?
      jaxsl bias-variance --problem sine --bumps 24 --width 0.05 --grid l2=log:0.01:10:20 --grid n_train=25,100

    \b
    Your own table, with the result as JSON:
      jaxsl bias-variance cars.csv --target mpg --features horsepower,weight --grid degree=1..4 --json

    \b
    Three classifiers on the same training sets:
      jaxsl bias-variance --problem fish --model lda,qda,logistic --loss brier

    \b
    A spreadsheet's export, with a title, semicolons, decimal commas and gaps:
      jaxsl bias-variance export.csv --target mpg --skip-rows 2 --sep ';' --decimal , --drop-missing
    """
    grid = parse_grid(modelling.grid)
    models = Models(modelling, data, grid)
    check_outputs(output, [data.file, sampling.test_file], plot_fits=plot_fits)
    source, rows = build_source(data, sampling, grid, models.classify)
    if plot_fits and (models.classify or "n_features" in swept(grid) or count_inputs(source) != 1):
        raise ValueError("--plot-fits needs a regression on one input. Use --plot, or name one column in --features.")
    study = sl.bias_variance(models.build(rows), source, grid=grid, **given(repeats), **run.arguments())
    report(study, output)
    if plot_fits:
        study.plot_fits(plot_fits)
