"""The measurements of the guide's experiments support its conclusions."""

import importlib
import re
from pathlib import Path

import pytest

pytest.importorskip("sklearn")
Figure = pytest.importorskip("matplotlib.figure").Figure
MAKE_FIGURES = importlib.import_module("docs.figures.make")
EXPERIMENTS = MAKE_FIGURES.EXPERIMENTS
DOCS = Path(__file__).parents[3] / "docs"

pytestmark = pytest.mark.cpu


def run_experiment(name):
    return list(EXPERIMENTS[name](Figure()).values())


def test_every_referenced_figure_has_experiment_and_file():
    pages = "".join(page.read_text("utf-8") for page in DOCS.glob("*.md") if page.name != "performance.md")
    referenced_names = set(re.findall(r"figures/(\w+)\.png", pages))
    assert referenced_names == set(EXPERIMENTS) and all(
        (DOCS / f"figures/{name}.png").exists() for name in referenced_names
    )


def test_lr_above_two_diverges():
    assert run_experiment("parabola") == pytest.approx([2 * (1 - lr) ** 12 for lr in (0.4, 1.8, 2.1)])


def test_larger_batches_reduce_scatter_and_single_samples_escape():
    single, sixteen, full_batch, *escaped = run_experiment("batches")
    assert single / sixteen == pytest.approx(4, rel=0.25) and full_batch < 1e-3
    assert escaped[0] > 80 and escaped[1:] == [0, 0]


def test_only_slow_decay_converges():
    constant, slow, fast, full_batch = run_experiment("decay")
    assert full_batch < 1e-20 < slow < constant / 100 and fast > 10 * constant


def test_moderate_momentum_is_fastest_in_valley():
    results = run_experiment("valley")
    for no_momentum, moderate_momentum, high_momentum in (results[0::2], results[1::2]):
        assert moderate_momentum < no_momentum / 2 and high_momentum > no_momentum


def test_momentum_escapes_saddle_and_shallow_minimum():
    sgd_steps, sgd_loss, steps, loss = run_experiment("obstacles")
    assert steps < sgd_steps / 3 and loss < 0 < sgd_loss


def test_drawn_vectors_sum_to_step():
    assert run_experiment("vectors")[::2] == pytest.approx([0, 0], abs=1e-12)


def test_nag_overshoots_less_than_momentum():
    across, along, nag_across, nag_along = run_experiment("nesterov")
    assert nag_across < across / 3 and nag_along < along


def test_adagrad_fits_rare_and_common_features_and_steps_shrink():
    results = run_experiment("adagrad")
    (slow, _, _, rare), (_, fast, _, common) = results[:4], results[4:8]
    assert rare < slow / 10 and common < fast / 10
    assert results[8:] == pytest.approx([10_000**-0.5, 1])


def test_eps_inside_matches_its_root_outside():
    assert run_experiment("epsilon") == pytest.approx([1, 0.01, 0.01], rel=0.02)


def test_rprop_needs_full_batches():
    results = run_experiment("rprop")
    assert results[0] < min(results[1:3]) / 5 and results[3] > 10 * max(results[4:])


def test_adadelta_loss_is_between_tuned_and_default_rules():
    untuned, *results = run_experiment("adadelta")
    by_eps, defaults, tuned = results[:5], results[5:8], results[8:]
    assert max(tuned) < untuned < min(defaults) and max(by_eps) > 10 * min(by_eps)


def test_uncorrected_adam_step_sizes():
    max_step_size = max((1 - 0.9**t) / (1 - 0.999**t) ** 0.5 for t in range(1, 100))
    assert run_experiment("bias") == pytest.approx([0.1, 10**0.5, max_step_size], rel=1e-5)


def test_nadam_forms_differ_at_first_step_and_overshoot_less():
    results = run_experiment("nadam")
    assert results[:4] == pytest.approx([1, 1.056, 1.9, 1.474], abs=1e-3) and max(results[5:]) < results[4]


def test_only_muon_equalizes_singular_values():
    sgd_ratio, adam_ratio, muon_ratio = run_experiment("muon")
    assert sgd_ratio == pytest.approx(0.1, rel=0.01) and sgd_ratio < adam_ratio < 0.3 and muon_ratio > 0.8


def test_saved_figure_is_palette_png(tmp_path):
    MAKE_FIGURES.save_figure(Figure(), tmp_path / "empty.png")
    with pytest.importorskip("PIL.Image").open(tmp_path / "empty.png") as image:
        assert (image.format, image.mode) == ("PNG", "P")
