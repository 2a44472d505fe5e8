"""`jaxsl show` and `jaxsl merge`, which work on saved files."""

from pathlib import Path
from typing import Annotated, Any

import typer

import jaxsl as sl
from jaxsl.cli.options import Level, Out, OutputOptions, Summary, refuse
from jaxsl.cli.output import checked_outputs, report


def show(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file that jaxsl saved.", rich_help_panel="Input")],
    output: OutputOptions,
    summary: Summary = False,
    level: Level = None,
) -> None:
    """Print, export or plot a saved result.

    FILE holds a study, a checkpoint, a simulation, a cross-validation or a fit. Nothing in it is executed.

    \b
    How far has a run come? Its checkpoint can be read while it runs:
      jaxsl show run.npz

    \b
    The numbers for another program, and a picture:
      jaxsl show run.npz --json
      jaxsl show run.npz --csv cells.csv --plot run.png

    \b
    A fit's coefficients with their standard errors, also as LaTeX:
      jaxsl show fit.npz --summary --latex coefficients.tex
    """
    refuse(["level"] * (level is not None and not summary), "without --summary")
    with checked_outputs(output, [file]):
        result = sl.load(file)
        if summary and not isinstance(result, sl.Fit):
            raise ValueError(f"--summary needs a fit, and {file} holds none. Save one with `jaxsl cv ... --save-fit`.")
        _report((result.summary() if level is None else result.summary(level)) if summary else result, output)


def merge(
    parts: Annotated[
        list[Path], typer.Argument(metavar="PARTS", help="The files of the shards.", rich_help_panel="Input")
    ],
    output: OutputOptions,
    out: Out = None,
) -> None:
    """Join the shards of one study, and save the whole to --out.

    Parts that overlap or differ in a setting are refused. If some are lacking, the result says so.

    \b
    Run two halves, on any machines, and join them:
      jaxsl bias-variance --problem sine --grid degree=0..9 --replicates 1000000 --shard 0/2 --out part-0.npz
      jaxsl bias-variance --problem sine --grid degree=0..9 --replicates 1000000 --shard 1/2 --out part-1.npz
      jaxsl merge part-*.npz --out run.npz
    """
    if out is None:
        raise ValueError("Name the file for the merged result with --out.")
    with checked_outputs(output, parts, out=out):
        _report(sl.merge(parts), output, out)


def _report(result: Any, output: OutputOptions, out: Path | None = None) -> None:
    from jaxsl.cli.fit_view import FitView

    if output.plot and not hasattr(result, "plot"):
        kind = "fit" if isinstance(result, sl.Fit) else type(result).__name__.lower()
        raise ValueError(f"--plot cannot draw a {kind}. Leave it out, or export the numbers with --csv.")
    report(FitView(result) if isinstance(result, sl.Fit) else result, output, out)
