"""Runs the command in this process."""

import json
import shlex

import pytest
from typer.testing import CliRunner

from jaxsl.cli.main import app


def run(line, charset="utf-8"):
    """`app` is the command without the compilation cache, so this process's JAX is left alone."""
    return CliRunner(charset=charset).invoke(app, shlex.split(line), catch_exceptions=False)


def output_of(line):
    result = run(line)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def as_json(line):
    return json.loads(output_of(line + " --json"), parse_constant=pytest.fail)


def error_of(line):
    result = run(line)
    assert result.exit_code == 2 and result.stderr.startswith("Error: ") and result.stderr.count("\n") == 1
    return result.stderr
