"""`jaxsl predict`."""

from pathlib import Path
from typing import Annotated

import typer

import jaxsl as sl
from jaxsl.cli.options import FormatOptions, Keep, OutputOptions, PredictionsCsv
from jaxsl.cli.output import checked_outputs, print_csv, write_csv


def predict(
    fit: Annotated[Path, typer.Argument(metavar="FIT", help="A saved fit.", rich_help_panel="Input")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The rows to predict.", rich_help_panel="Input")],
    reading: FormatOptions,
    csv: PredictionsCsv = None,
    keep: Keep = None,
) -> None:
    """Predict for the rows of a table, with a saved fit.

    The fit's columns are found in FILE by name. The result has a row for each row of FILE: the column `prediction`,
    and for a classifier the probability of each class. With --drop-missing, a row that lacks a value is left empty.
    A fit remembers how its own table wrote numbers and missing values.

    \b
    Choose a model, keep it, and predict:
      jaxsl cv cars.csv --target mpg --grid l2=log:0.01:100:9 --standardize --save-fit fit.npz
      jaxsl predict fit.npz new.csv --keep id --csv predictions.csv

    \b
    A file with no header:
      jaxsl predict fit.npz new.data --names horsepower,weight,origin
    """
    with checked_outputs(OutputOptions(csv=csv), [fit, file]):
        from jaxsl.cli.new_rows import read_new_rows
        from jaxsl.cli.predictions import predictions

        if not isinstance(loaded := sl.load(fit), sl.Fit):
            raise ValueError(f"{fit} holds a result, but no fit. Save one with `jaxsl cv ... --save-fit FILE`.")
        table = predictions(loaded, *read_new_rows(loaded, file, reading, keep))
        if csv:
            write_csv(table, csv)
        else:
            print_csv(table)
