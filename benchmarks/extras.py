"""Time clipping, EMA and state formats against torch's equivalent: python -m benchmarks.extras [MODEL ...]"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.baselines import make_parameters, make_talweg_optimizer
from benchmarks.features import FusedAdamW
from benchmarks.models import DEFAULT_MODELS
from benchmarks.timing import measure_speedup, print_header, print_row

CLIP_AND_EMA = {"max_grad_norm": 1.0, "ema_decay": 0.999}
BFLOAT16_STATE = {"state_dtype": torch.bfloat16}


def make_clip_and_ema_step(parameters):
    """Return a torch step of three passes: clipping, fused AdamW and an EMA update."""
    return FusedAdamW(parameters, **CLIP_AND_EMA).step


def make_fused_step(parameters):
    return torch.optim.AdamW(parameters, fused=True).step


class Case(NamedTuple):
    """The weight dtype and AdamW options for talweg. The baseline always has float32 weights."""

    dtype: torch.dtype
    options: dict
    make_baseline_step: Callable


CASES = {
    "clip + AdamW + EMA": Case(torch.float32, CLIP_AND_EMA, make_clip_and_ema_step),
    "the same, bfloat16 state": Case(torch.float32, CLIP_AND_EMA | BFLOAT16_STATE, make_clip_and_ema_step),
    "AdamW, bfloat16 state": Case(torch.float32, BFLOAT16_STATE, make_fused_step),
    "AdamW, 8-bit state": Case(torch.float32, {"state_dtype": "8bit"}, make_fused_step),
    "the same, bfloat16 weights": Case(torch.bfloat16, {"state_dtype": "8bit"}, make_fused_step),
    "AdamW, master weights": Case(torch.bfloat16, {"master_weights": True}, make_fused_step),
}


def measure_case(case, model):
    optimizer = make_talweg_optimizer("AdamW", make_parameters(model, case.dtype), **case.options)
    return measure_speedup(optimizer.step, case.make_baseline_step(make_parameters(model)))


def main(models):
    print_header("against torch in float32", *models)
    for label, case in CASES.items():
        print_row(label, *(measure_case(case, model) for model in models))


if __name__ == "__main__":
    main(sys.argv[1:] or list(DEFAULT_MODELS))
