"""`talweg compare` on the command line."""

import json
import re
import textwrap
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.cpu, pytest.mark.lab, pytest.mark.usefixtures("shorten_timings")]

PROBLEM_SOURCE = """
import functools, itertools, signal
import torch, talweg
from talweg.lab import Problem
from sibling import DATA

print("loading")
step_counter = itertools.count()

def make_problem(callback):
    def loss(output, targets):
        if output.requires_grad and next(step_counter) == 13:  # after the smoke test and two runs of 5 steps
            callback()
        return torch.nn.functional.mse_loss(output, targets)
    return Problem(lambda: torch.nn.Linear(2, 1), DATA, loss)

problem = make_problem(lambda: print("training"))
interrupted = make_problem(lambda: signal.default_int_handler(signal.SIGINT, None))
failing = make_problem(lambda: 1 / 0)
mismatched = Problem(lambda: torch.nn.Linear(3, 1), DATA, torch.nn.functional.mse_loss)

@functools.cache
def get_problem():
    return problem

@talweg.rule
def signs(x, g, *, lr=0.01):
    return x - lr * talweg.ops.sign(g)
"""
THREE_RULES = "--rule", "sgd", "--rule", "adam", "--rule", "nag"


@pytest.fixture(autouse=True)
def _write_user_files(tmp_path):
    (tmp_path / "work.py").write_text(PROBLEM_SOURCE)
    (tmp_path / "sibling.py").write_text("import torch\nDATA = torch.eye(2), torch.ones(2, 1)")
    (tmp_path / "broken.py").write_text("x = 1\nimport absent_package")
    (tmp_path / "invalid_syntax.py").write_text("def (")
    (tmp_path / "exiting.py").write_text("raise SystemExit(0)")


def test_default_rules_learn_digits(talweg):
    status, out, _ = talweg("compare", "--json")
    records = {record["rule"]: record for record in json.loads(out)}
    assert status == 0
    assert " ".join(records) == "sgd momentum nag count_scaled adagrad rprop rmsprop adadelta adam nadam muon"
    for name, record in records.items():
        assert 0.9 <= record["test_accuracy"] <= 1 and record["train_loss"] < 0.5 and record["step_us"] > 0
        assert (record["torch_step_us"] is None) == (name in ("nag", "count_scaled", "muon"))
    assert records["adadelta"]["hyperparameters"]["rho"] == 0.9
    assert Path("talweg-results/compare.png").read_bytes().startswith(b"\x89PNG")
    assert Path("talweg-results/compare.json").read_text() == out


def test_printed_code_runs(talweg):
    status, out, _ = talweg(
        "compare", "work.py:get_problem", "--rule", "work.py:signs:lr=0.05", "--rule", "sgd", "--seeds", 2
    )
    lines = out.splitlines()
    assert status == 0 and lines[3].startswith("signs lr=0.05") and "±" in lines[3]
    assert "acc" not in lines[2]
    namespace = {"model": torch.nn.Linear(1, 1)}
    exec(out[out.index("from talweg import") :], namespace)
    assert (type(namespace["optimizer"]).__name__, namespace["optimizer"].defaults["lr"]) == ("Signs", 0.05)
    assert namespace["scheduler"].optimizer is namespace["optimizer"]


def test_json_output_is_clean_and_existing_files_are_kept(talweg):
    Path("out").mkdir()
    Path("out/compare.png").write_text("existing")
    _, out, err = talweg("compare", "work.py:problem", *THREE_RULES, "--out", "out", "--json")
    assert len(json.loads(out)) == 3 and "loading" in err and "training" in err
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "compare-2.json",
        "compare-2.png",
        "compare.png",
    ]
    assert Path("out/compare.png").read_text() == "existing"


@pytest.mark.parametrize(
    ("name", "expected", "message"),
    [("interrupted", 130, "Interrupted"), ("failing", 2, "ZeroDivisionError")],
)
def test_finished_runs_survive_interrupt_and_error(talweg, name, expected, message):
    status, out, err = talweg("compare", f"work.py:{name}", *THREE_RULES)
    assert status == expected and message in out + err
    assert "adam" in out and "nag" not in out
    assert [record["rule"] for record in json.loads(Path("talweg-results/compare.json").read_text())] == [
        "sgd",
        "adam",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.py:problem", "absent.py: no such file"),
        ("broken.py:problem", "broken.py, line 2: ModuleNotFoundError: No module named 'absent_package'"),
        ("invalid_syntax.py:problem", "SyntaxError"),
        ("exiting.py:problem", "SystemExit"),
        ("sibling.py:DATA", "gives a tuple"),
        ("adam", "name rules with --rule"),
        ("work.py:problem --hidden 3", "built-in network"),
        ("text --hidden 3", "omit it with text"),
        ("--epochs 1 --steps 1", "not both"),
        ("--schedule step", "invalid choice"),
        ("--rule adamm", "no rule 'adamm'"),
        ("--rule adam:rho=1", "no hyperparameter 'rho'"),
        ("--rule sgd --rule adam:state_dtype=8bit,differentiable=true", "cannot have both"),
        ("--epochs 0", "--epochs"),
        ("--seeds two", "--seeds"),
        ("--batch-size half", "'full'"),
        ("--hidden 5,-1", "--hidden"),
        ("--hidden 100000,100000", "the limit is"),
        ("--target-loss nan", "finite"),
        ("--device abacus", "device 'abacus'"),
        ("--device meta", "device 'meta'"),
        ("--out work.py", "cannot write results"),
        ("--color", "unrecognized arguments: --color"),
    ],
)
def test_invalid_arguments_print_one_line(run_expecting_error, arguments, message):
    assert message in run_expecting_error("compare", *arguments.split())


def test_model_data_mismatch_names_user_file(talweg):
    status, _, err = talweg("compare", "work.py:mismatched")
    assert status == 2 and re.search("work.py: RuntimeError: .*mat1 and mat2", err.splitlines()[-1])


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--data absent", "absent does not exist"),
        ("--data table.csv", "table.csv is a file, not a directory"),
        ("--data .", ". has no MNIST-format files"),
        ("text --data absent", "absent does not exist"),
        ("text --data .", ". is not a regular file"),
        ("text --data table.csv", "table.csv has 8 bytes"),
    ],
)
def test_unusable_data_path_lists_accepted_forms(talweg, arguments, reason):
    Path("table.csv").write_text("a,b\n1,2\n", newline="")
    status, out, err = talweg("compare", *arguments.split())
    assert (status, out) == (2, "")
    assert reason in err and "directory of MNIST-format files" in err and "text file" in err
    assert "problem = Problem(" in err


def test_example_in_data_error_is_a_working_problem(talweg):
    message = talweg("compare", "--data", "absent").err
    Path("example.py").write_text(textwrap.dedent(message[message.index("    import torch") :]))
    assert talweg("compare", "example.py:problem", "--rule", "adam", "--epochs", 1).status == 0
