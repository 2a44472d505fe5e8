"""The entry point. Modules of this package import JAX and pandas on use, so that help is instant."""

import functools
import os
import signal
import sys
from typing import Annotated

import typer

from jaxsl.cli.bias_variance import bias_variance
from jaxsl.cli.command import INTERRUPTED, register
from jaxsl.cli.cv import cv
from jaxsl.cli.estimator_study import estimator_study
from jaxsl.cli.info import info
from jaxsl.cli.predict import predict
from jaxsl.cli.saved import merge, show
from jaxsl.runtime.disk_cache import keep_compilations
from jaxsl.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"jaxsl {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """How much of a model's error is bias, variance and noise, and which settings make it least?

    \b
    Try a simulation, then a table of your own:
      jaxsl bias-variance --problem sine --n-train 100 --grid degree=0..9 --plot sine.png
      jaxsl bias-variance cars.csv --target mpg --features horsepower --grid degree=1..4
      jaxsl cv cars.csv --target mpg --features horsepower --grid degree=1..4 --save-fit fit.npz
      jaxsl predict fit.npz new.csv --csv predictions.csv

    Each command's --help has more examples.
    """


for _command in bias_variance, estimator_study, cv, predict, show, merge, info:
    register(app, _command)


def main() -> None:
    keep_compilations()
    # Under Python's own handler, the library lets a compilation finish before Ctrl-C acts. The command need not wait,
    # because it skips Python's shutdown.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, functools.partial(signal.default_int_handler))
    try:
        app(prog_name="jaxsl")
    except SystemExit as stop:
        if stop.code == INTERRUPTED:  # an abandoned compilation runs on in a thread, and would crash Python's shutdown
            sys.stderr.flush()
            os._exit(INTERRUPTED)
        raise
