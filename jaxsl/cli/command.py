"""Turns a function of option groups into a command, with sectioned help and one-line errors and warnings."""

import dataclasses
import inspect
import io
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

import jaxsl as sl

INTERRUPTED = 130


def register(app: typer.Typer, function: Callable[..., None]) -> None:
    """Add `function` as a command. A parameter whose type is a dataclass stands for all of its fields."""
    own = inspect.signature(function).parameters
    groups = {name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)}
    fields = {name: inspect.signature(own[name].annotation).parameters for name in groups}
    flat = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name in own
        for parameter in (fields[name].values() if name in groups else [own[name]])
    ]

    def command(**values: Any) -> None:
        with _plain_messages(values.get("checkpoint")):
            built = {name: own[name].annotation(**{key: values.pop(key) for key in fields[name]}) for name in groups}
            function(**built, **values)

    vars(command)["__signature__"] = inspect.Signature(flat)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    app.command(function.__name__.replace("_", "-"), cls=_Sectioned, help=function.__doc__)(command)


class _Sectioned(TyperCommand):
    """Typer groups options only in its rich mode, which would also box and wrap the error messages."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, group in itertools.groupby(self.get_params(ctx), lambda p: getattr(p, "rich_help_panel", None)):
            with formatter.section(title or "Other"):
                formatter.write_dl([record for parameter in group if (record := parameter.get_help_record(ctx))])


@contextmanager
def _plain_messages(checkpoint: Path | None) -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # as on standard error, escape what the encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = _show_warning
        try:
            yield
        except BrokenPipeError:
            raise
        except (ValueError, OSError, MemoryError) as error:
            _say("Error", str(error) or "Out of memory. Use a smaller grid, or fewer rows or test points.")
            raise typer.Exit(2) from error
        except KeyboardInterrupt as error:
            saved = checkpoint is not None and checkpoint.exists()
            _say("Interrupted", f"the same command resumes from {checkpoint}." if saved else "the run did not finish.")
            raise typer.Exit(INTERRUPTED) from error
        except sl.FitError as error:  # last, because looking up the name imports JAX
            _say("Error", error)
            raise typer.Exit(2) from error


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    # A killed run or a full disk can leave an entry cut short. JAX then compiles again, but never replaces the entry.
    if "reading persistent compilation cache entry" in str(message):
        message = f"{message}. The results are not affected. Delete the cache folder, which `jaxsl info` names."
    _say("Warning", message)


def _say(kind: str, message: Any) -> None:
    from jaxsl.report.table import printable

    print(f"{kind}: {printable(' '.join(map(str.strip, str(message).splitlines())))}", file=sys.stderr)
