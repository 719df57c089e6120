"""The test cases of the classes that come from other libraries, or whose rules have reductions."""

from dataclasses import dataclass
from typing import override

import pytest
import torch

from tests.oracles import DEFAULT_LR, OptimizerCase

ORACLES = {
    "Adafactor": ("torch.optim", "Adafactor", {"foreach": False}),
    "ASGD": ("torch.optim", "ASGD", {"foreach": False}),
    "LAMB": ("timm.optim", "Lamb", {"foreach": False}),
    "StableAdamW": ("optimi", "StableAdamW", {"foreach": False, "triton": False}),
    "Prodigy": ("prodigyopt", "Prodigy", {}),
    "AdEMAMix": ("pytorch_optimizer", "AdEMAMix", {"foreach": False}),
}
"""For each class: the module and name of its oracle, and the keywords that select the oracle's plain loop."""


def import_oracle(class_name):
    module_name, oracle_name, _ = ORACLES[class_name]
    return getattr(pytest.importorskip(module_name), oracle_name)


@dataclass
class OracleCase(OptimizerCase):
    """A case whose reference is the class in `ORACLES`."""

    @override
    def create_reference(self, params):
        options = {"lr": DEFAULT_LR} | self.options | ORACLES[self.name][2]
        if self.name != "LAMB":
            return import_oracle(self.name)(params, **options)
        # talweg clips as `clip_grad_norm_` does, which unlike timm adds 1e-6 to the norm.
        reference = import_oracle(self.name)(params, **(options | {"max_grad_norm": None}))
        if max_norm := options.get("max_grad_norm", 1.0):
            reference.register_step_pre_hook(lambda *_: clip_gradients(params, max_norm))
        return reference


def clip_gradients(params, max_norm):
    torch.nn.utils.clip_grad_norm_(params, max_norm)


# A large d0 makes the first steps visible, and eps is explicit where its default depends on the dtype.
PRODIGY_OPTIONS = {"lr": 1.0, "d0": 1e-2}
ADAFACTOR_OPTIONS = {"eps": (1e-7, 1e-3)}
BASIC_ORACLE_CASES = [
    OracleCase("Adafactor", ADAFACTOR_OPTIONS),
    OracleCase("ASGD", {"t0": 2}),
    OracleCase("LAMB"),
    OracleCase("StableAdamW"),
    OracleCase("Prodigy", PRODIGY_OPTIONS),
    OracleCase("AdEMAMix"),
]
ORACLE_CASES = [
    *BASIC_ORACLE_CASES,
    OracleCase(
        "Adafactor",
        {"lr": 0.5, "beta2_decay": -0.5, "eps": (0.1, 1.0), "d": 1.1, "weight_decay": 0.1, "maximize": True},
    ),
    OracleCase("ASGD", {"lambd": 0.1, "alpha": 0.5, "t0": 0, "weight_decay": 0.1, "maximize": True}),
    OracleCase("LAMB", {"weight_decay": 0, "max_grad_norm": None}),
    OracleCase("LAMB", {"weight_decay": 0, "always_adapt": True, "trust_clip": True, "caution": True}),
    OracleCase("LAMB", {"bias_correction": False, "grad_averaging": False, "decoupled_decay": True}),
    OracleCase("LAMB", {"weight_decay": 0.1, "decoupled_decay": True, "corrected_weight_decay": True}),
    OracleCase("StableAdamW", {"betas": (0.5, 0.8), "eps": 1e-2, "weight_decay": 0}),
    OracleCase("StableAdamW", {"decouple_lr": True, "max_lr": 0.2, "weight_decay": 1e-3}),
    OracleCase("Prodigy", PRODIGY_OPTIONS | {"weight_decay": 0.1, "use_bias_correction": True, "d_coef": 2}),
    OracleCase("Prodigy", PRODIGY_OPTIONS | {"weight_decay": 0.1, "decouple": False, "growth_rate": 1.1}),
    OracleCase("Prodigy", PRODIGY_OPTIONS | {"betas": (0, 0.9), "beta3": 0.5, "safeguard_warmup": True}),
    OracleCase("AdEMAMix", {"betas": (0.8, 0.9, 0.99), "t_alpha_beta3": 5, "weight_decay": 0.1}),
    OracleCase("AdEMAMix", {"weight_decay": 0.1, "weight_decouple": True, "maximize": True, "alpha": 2.0}),
    OracleCase("AdEMAMix", {"weight_decay": 0.01, "weight_decouple": True, "fixed_decay": True}),
]

parametrize_oracle_classes = pytest.mark.parametrize("case", BASIC_ORACLE_CASES, ids=lambda case: case.name)
