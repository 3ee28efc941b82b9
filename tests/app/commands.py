"""The `hornbeam` command, run in this process."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

import pytest

from hornbeam.app import cli

ENGINE = ["--dtype", "float64", "--cache-tokens", "1024"]


class Done(NamedTuple):
    status: int
    out: str
    err: str


def hornbeam(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        patch.object(sys, "argv", ["hornbeam", *map(str, arguments)]),
        patch("hornbeam.engine.jit.compiler.report_compiling"),  # Any test may be the first.
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as exit,
    ):
        cli.main()
    if isinstance(code := exit.value.code, str):  # Python would print it, and exit with 1.
        return Done(1, out.getvalue(), err.getvalue() + code)
    return Done(code or 0, out.getvalue(), err.getvalue())
