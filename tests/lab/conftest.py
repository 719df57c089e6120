import sys
from typing import NamedTuple

import pytest

from talweg.lab.cli import main


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def _isolate_working_directory(tmp_path, monkeypatch, set_thread_count):
    """Run each test in an empty directory, and unload the modules that it imported from there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    set_thread_count(1)  # the models are tiny
    yield
    for path in tmp_path.rglob("*.py"):
        if str(tmp_path) in (getattr(sys.modules.get(path.stem), "__file__", None) or ""):
            del sys.modules[path.stem]


@pytest.fixture
def shorten_timings(monkeypatch):
    monkeypatch.setattr("talweg.lab.comparison.timing.MIN_SECONDS", 0)


@pytest.fixture
def talweg(capsys):
    """Return a function that runs the `talweg` command."""

    def run_command(*arguments):
        status = main(list(map(str, arguments)))
        return CommandResult(status, *capsys.readouterr())

    return run_command


@pytest.fixture
def run_expecting_error(talweg, tmp_path):
    """Return a function that runs a command which must print one error line and write no results."""

    def run_command(*arguments):
        status, out, err = talweg(*arguments)
        assert (status, out, err.count("\n")) == (2, "", 1), err
        assert not (tmp_path / "talweg-results").exists()
        return err

    return run_command
