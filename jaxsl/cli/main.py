"""The entry point. Modules of this package import JAX and pandas on use, so that help is instant."""

from typing import Annotated

import typer

from jaxsl.cli.bias_variance import bias_variance
from jaxsl.cli.cache import keep_compilations
from jaxsl.cli.command import register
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

    Each command's --help has more examples.
    """


register(app, bias_variance)


def main() -> None:
    keep_compilations()
    app(prog_name="jaxsl")
