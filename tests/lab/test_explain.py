"""`talweg explain`, checked against live optimizers and against parsers of the printed kernels."""

import ast
import os
import subprocess
import sys

import llvmlite.binding
import pytest
import torch

from talweg import optim, rules

pytestmark = pytest.mark.cpu

BASE_INSTALL_SCRIPT = """
import contextlib, sys
sys.modules.update(dict.fromkeys(["torch", "triton", "matplotlib", "rich", "sklearn", "scipy"]))
from talweg.lab.cli import main
for command in ([], ["compare"], ["paths"], ["explain"]):
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
assert main(["explain"]) == main(["explain", "adam", "--kernel"]) == 0
assert main(["explain", "adam", "--kernel", "triton"]) == 0
sys.exit(main(["compare"]))
"""


def find_table_row(output, name):
    """Return the cells of the first line of `output` that starts with the word `name`."""
    return next(line.split() for line in output.splitlines() if line.split()[:1] == [name])


def get_kernel_source(talweg, rule_name, language):
    output = talweg("explain", rule_name, "--kernel", language).out
    description, kernel = output.split(f"Kernel ({language})\n")
    assert description.strip() == talweg("explain", rule_name).out.strip()
    return "\n".join(line.removeprefix("    ") for line in kernel.splitlines())


def test_base_install_runs_explain_and_reports_missing_extra():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONIOENCODING": "ascii"}
    process = subprocess.run(
        [sys.executable, "-c", BASE_INSTALL_SCRIPT], capture_output=True, text=True, env=environment
    )
    assert (process.returncode, process.stderr.count("\n")) == (2, 1), process.stderr
    assert "pip install torch matplotlib rich scikit-learn" in process.stderr
    assert process.stdout.count("usage: talweg") == 4
    assert "Kingma and Ba" in process.stdout


@pytest.mark.parametrize("name", rules.RULES)
def test_listed_and_described_state_sizes_match_optimizer_state(talweg, name):
    weight = torch.ones(64, 64, requires_grad=True)
    weight.grad = torch.ones(64, 64)
    optimizer = optim.from_rule(name)([weight])
    optimizer.step()
    expected_bytes = sum(buffer.nbytes for buffer in optimizer.state[weight].values() if buffer.ndim) // 64**2
    assert find_table_row(talweg("explain").out, name)[1] == str(expected_bytes)
    description = talweg("explain", name).out
    assert f" {expected_bytes} bytes per parameter" in description
    assert description.count("Source:") == description.count("Elsewhere:") == 1


def test_printed_defaults_match_torch(talweg):
    description = talweg("explain", "adam").out
    expected = torch.optim.Adam([torch.ones(1)]).defaults
    expected["beta1"], expected["beta2"] = expected["betas"]
    for name in ("lr", "beta1", "beta2", "eps", "weight_decay"):
        assert float(find_table_row(description, name)[1]) == expected[name]
    assert " ".join(find_table_row(description, "beta2")[2:]) == "[0, 1)"


def test_description_reflects_options(talweg):
    description = talweg("explain", "adam").out
    assert "m = beta1 * m + (1 - beta1) * g" in description
    assert (
        "8 bytes per parameter in float32, 4 with state_dtype=bfloat16, 2.03 with state_dtype=8bit"
        in description
    )
    assert "12 bytes per parameter" in talweg("explain", "adam:amsgrad=true").out


def test_user_rule_is_described(talweg, tmp_path):
    source = "@talweg.rule\ndef heavy(x, g, m, *, lr):\n    return x - lr * m, m + g\n"
    (tmp_path / "custom.py").write_text("import talweg\n" + source)
    description = talweg("explain", "custom.py:heavy").out
    assert "return x - lr * m, m + g" in description
    assert find_table_row(description, "lr")[1] == "required"
    assert "4 bytes per parameter" in description


@pytest.mark.parametrize("language", ["llvm", "asm", "triton"])
def test_kernel_has_square_root_only_if_rule_does(talweg, language):
    assert "sqrt" in get_kernel_source(talweg, "rmsprop", language)
    assert "sqrt" not in get_kernel_source(talweg, "sgd", language)


def test_printed_kernels_are_valid_source(talweg):
    llvmlite.binding.parse_assembly(get_kernel_source(talweg, "rmsprop", "llvm")).verify()
    syntax_tree = ast.parse(get_kernel_source(talweg, "rmsprop", "triton"))
    called_names = {ast.unparse(node.func) for node in ast.walk(syntax_tree) if isinstance(node, ast.Call)}
    assert "tl.store" in called_names


def test_invalid_arguments_are_reported(run_expecting_error):
    assert "did you mean" in run_expecting_error("explain", "adamm")
    assert "needs a rule" in run_expecting_error("explain", "--kernel")
    assert "invalid choice" in run_expecting_error("explian")
