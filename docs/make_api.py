"""Writes api.md from the docstrings. Run `make docs`."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxsl as sl
import jaxsl.sklearn
from jaxsl.studies.fits.generative import GaussianFit, NetworkFit
from jaxsl.studies.fits.result import ClassifierFit, RegressionFit
from jaxsl.studies.selection.result import CrossValidation
from jaxsl.studies.simulate import Simulation
from jaxsl.studies.variance.variance_split import VarianceSplit

RESULTS = [RegressionFit, ClassifierFit, GaussianFit, NetworkFit, CrossValidation, Simulation, VarianceSplit]
MADE_BY_DRIVERS = (sl.Fit, sl.Study, *RESULTS)
WITH_METHODS = (*MADE_BY_DRIVERS, sl.Model, sl.Source, sl.BeliefNetwork)


def call(name: str, thing: Any) -> str:
    """The signature without annotations."""
    if isinstance(thing, property) or thing in (*MADE_BY_DRIVERS, sl.Model, sl.Source, sl.Status, sl.FitWarning):
        return name
    parameters = [p for p in inspect.signature(thing).parameters.values() if p.name != "self"]
    signature = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    return name + re.sub(r"<function (\w+) at \w+>", r"\1", signature)


def prose(thing: Any) -> str:
    """A docstring with its indented sections as lists, and its example as a block."""
    text, arrows, example = inspect.cleandoc(thing.__doc__ or "").partition(">>> ")
    text = re.sub(r"^(Args|Attributes):\n", r"\n", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4}(\w+(?:, \w+)*): ", r"- **\1**: ", text, flags=re.MULTILINE)
    text = re.sub(r"\n{3,}", "\n\n", re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE)).strip()
    return text + (f"\n\n```pycon\n{arrows}{example}\n```" if arrows else "")


def entry(name: str, thing: Any) -> Iterator[str]:
    yield f"### {name}"
    if (signature := call(name, thing)) != name:
        yield f"`{signature}`"
    yield prose(thing)
    if thing in WITH_METHODS:
        members = {
            k: v for k, v in vars(thing).items() if k[0] != "_" and (inspect.isfunction(v) or isinstance(v, property))
        }
        summaries = {k: " ".join(prose(v).split("\n\n")[0].split()) for k, v in members.items() if v.__doc__}
        yield "\n".join(f"- `{call(key, members[key])}`: {summary}" for key, summary in summaries.items())


def contents(module: Any) -> dict[str, Any]:
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    return {name: getattr(module, name) for name in getattr(module, "__all__", own) if name[0] != "_"}


def page() -> str:
    public = contents(sl)
    modules = {name: thing for name, thing in public.items() if inspect.ismodule(thing)} | {"sklearn": jaxsl.sklearn}
    sections = {
        "Functions": {name: thing for name, thing in public.items() if inspect.isfunction(thing)},
        "Classes": {name: thing for name, thing in public.items() if inspect.isclass(thing)},
        "Other results": {cls.__name__: cls for cls in RESULTS},
    } | {f"jaxsl.{name}": contents(module) for name, module in modules.items()}
    parts = ["# API", "Written from the docstrings by `make docs`."]
    for title, things in sections.items():
        parts += [f"## {title}", *(part for name, thing in things.items() for part in entry(name, thing) if part)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
