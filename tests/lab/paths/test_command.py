"""`talweg paths`, as a user runs it."""

import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from talweg.lab.cli import main
from talweg.lab.paths.surfaces import SURFACES

pytest.importorskip("matplotlib")
Image = pytest.importorskip("PIL.Image")
ImageSequence = pytest.importorskip("PIL.ImageSequence")
pytestmark = pytest.mark.cpu

BLUE, RED = (0x00, 0x72, 0xB2), (0xD5, 0x5E, 0x00)


def count_color_pixels(image, color):
    """Count the pixels above the legend that have `color`."""
    pixels = np.asarray(image.convert("RGB"), int)[: image.height * 8 // 10]
    return int((np.abs(pixels - color).max(axis=-1) < 12).sum())


@pytest.mark.parametrize("name", SURFACES)
def test_builtin_surface_plots_its_default_rules(name, capsys):
    assert main(["paths", name, "--out", "new/map.png"]) == 0
    assert capsys.readouterr().out.count("f(") == len(SURFACES[name].rules)
    with Image.open("new/map.png") as image:
        assert min(count_color_pixels(image, BLUE), count_color_pixels(image, RED)) > 300


def test_animation_frames_extend_trajectory(capsys):
    assert (
        main(["paths", "-x", "--start", "-2", "--steps", "5", "--rule", "sgd:lr=0.5", "--out", "a.GIF"]) == 0
    )
    with Image.open("a.GIF") as image:
        pixel_counts = [count_color_pixels(frame, BLUE) for frame in ImageSequence.Iterator(image)]
    assert len(pixel_counts) == 6 and pixel_counts == sorted(set(pixel_counts))


def test_user_rule_and_formula_produce_svg(tmp_path, capsys):
    (tmp_path / "mine.py").write_text("import talweg\n@talweg.rule\ndef half(x, g):\n    return x - g / 4\n")
    arguments = ["x² + y²", "--start", "-8,4", "--steps", "2", "--rule", "mine.py:half", "--out", "a.svg"]
    assert main(["paths", *arguments, "--view", "-9,1,-1,5"]) == 0
    assert capsys.readouterr().out == "half  f(-2, 1) = 5\nwrote a.svg\n"
    assert ElementTree.parse("a.svg").getroot().tag.endswith("svg")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "arguments",
    [
        ["0x + 0y", "--rule", "adam"],
        ["x^2 + y^2", "--start", "0,0", "--rule", "sgd"],
        ["exp(x^2 + y^2)", "--rule", "sgd:lr=1"],
        ["sqrt(x) + y", "--view", "-2,-1,0,1", "--rule", "sgd:lr=1"],
        ["tan x", "--steps", "1", "--noise", "2", "--rule", "nag"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_degenerate_surface_produces_plot(arguments, tmp_path):
    assert main(["paths", *arguments]) == 0
    assert (tmp_path / "talweg-results/paths.png").stat().st_size > 10_000


def test_default_output_path_overwrites_no_file(tmp_path, capsys):
    existing_path = tmp_path / "talweg-results/paths.png"
    existing_path.parent.mkdir()
    existing_path.write_text("existing")
    assert main(["paths", "parabola"]) == 0
    assert existing_path.read_text() == "existing" and "paths-2.png" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rosenbrok"], "did you mean 'rosenbrock'"),
        (["xᵀx"], "cannot read 'ᵀ'"),
        (["x^"], "cannot read the formula"),
        (["log(x)", "--start", "-1"], "no finite value and gradient at x = -1"),
        (["--start", "1"], "one number for each variable (x, y)"),
        (["--start", "1,a"], "expected numbers"),
        (["--start", "1,nan"], "expected numbers within"),
        (["--steps", "0"], "--steps must be from 1 to 100000"),
        (["--noise", "-1"], "--noise must be from 0"),
        (["--seed", "-1"], "--seed must be from 0"),
        (["--view", "1,0,0,1"], "--view needs"),
        (["--rule", "adan"], "did you mean 'adam'"),
        (["--rule", "adam:rho=1"], "no hyperparameter 'rho'"),
        (["--rule", "adam:master_weights=true"], "needs talweg.optim"),
        (["--rule", "adam"] * 21, "at most 20 rules"),
        (["--out", "a.jpg"], "must end in one of .png, .svg, .gif"),
        (["--step-size", "1"], "unrecognized arguments"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_arguments_print_one_line_and_write_nothing(arguments, message, tmp_path, capsys):
    assert main(["paths", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


def test_help_needs_no_optional_package():
    block_imports = "import sys; sys.modules.update(torch=None, matplotlib=None, PIL=None)"
    script = f"{block_imports}; from talweg.lab.cli import main; main(['paths', '--help'])"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "rosenbrock" in result.stdout
