"""Every `talweg` command in the shell blocks of the README and the manual runs."""

import shlex

import pytest

from tests.documentation import PAGES, get_code_blocks
from tests.lab.comparison.test_idx import write_dataset
from tests.subprocesses import REPOSITORY_ROOT

COMMANDS = [
    shlex.split(line, comments=True)[1:]
    for page in PAGES
    if page.name != "performance.md"  # its commands are benchmarks
    for block in get_code_blocks(page, "sh")
    for line in block.splitlines()
    if line.startswith("talweg ")
]

pytestmark = [pytest.mark.cpu, pytest.mark.lab, pytest.mark.usefixtures("shorten_timings")]


@pytest.fixture(autouse=True)
def _write_input_files(tmp_path):
    manual_page = REPOSITORY_ROOT / "docs" / "command-line.md"
    (tmp_path / "work.py").write_text(get_code_blocks(manual_page, "python")[0], "utf-8")
    (tmp_path / "corpus.txt").write_bytes(bytes(range(32, 127)) * 40)
    write_dataset(tmp_path / "fashion-mnist")


@pytest.fixture(autouse=True)
def _shorten_evaluations(monkeypatch):
    monkeypatch.setattr("talweg.lab.comparison.language_model.MAX_VALIDATION_SIZE", 8)
    monkeypatch.setattr("talweg.lab.comparison.language_model.MAX_TEST_SIZE", 8)
    monkeypatch.setattr("talweg.lab.comparison.training.MIN_CURVE_SAMPLE_COUNT", 8)


@pytest.mark.parametrize("arguments", COMMANDS, ids=" ".join)
def test_documented_command_succeeds(talweg, arguments):
    step_limit = [] if arguments[0] == "explain" else ["--steps", 2]
    status, out, err = talweg(*arguments, *step_limit)
    assert status == 0 and out, err
