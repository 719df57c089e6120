"""Each feature that `benchmarks.interfaces` times, with the other implementations that offer it."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.matrix_steps import SOAP_PERIOD, Float32Muon
from benchmarks.reductions import ORACLES


class Feature(NamedTuple):
    """A talweg class with options.

    Attributes:
        peers: Functions from parameters to an optimizer that does the same. The fastest is the baseline.
        period: The number of steps after which the work repeats.
    """

    class_name: str
    rule_name: str
    options: dict
    peers: list[Callable]
    period: int = 1

    @property
    def is_matrix_rule(self):
        return self.class_name in ("Muon", "NorMuon", "SOAP")


def create_peer(module_name, class_name, parameters, **options):
    return getattr(importlib.import_module(module_name), class_name)(parameters, **options)


def get_oracle_feature(class_name, rule_name):
    module_name, oracle_name, modes = ORACLES[class_name]
    peers = [partial(create_peer, module_name, oracle_name, **mode) for mode in modes]
    return Feature(class_name, rule_name, {}, peers)


class FusedAdamW(torch.optim.AdamW):
    """torch's fused AdamW, with the separate passes that stand in for talweg's options."""

    def __init__(self, params, lr=1e-3, *, max_grad_norm=None, ema_decay=None, track_norms=False):
        super().__init__(params, lr, fused=True)
        self.parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        self.max_grad_norm = max_grad_norm
        self.ema_decay = ema_decay
        self.track_norms = track_norms
        self.copies = [
            parameter.detach().clone() for parameter in self.parameters if ema_decay or track_norms
        ]

    @torch.no_grad()
    def step(self, closure=None):
        parameters = self.parameters
        if self.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(parameters, self.max_grad_norm, foreach=True)
        if self.track_norms:
            torch._foreach_copy_(self.copies, parameters)
        super().step(closure)
        if self.ema_decay:
            torch._foreach_lerp_(self.copies, parameters, 1 - self.ema_decay)
        if self.track_norms:
            torch._foreach_sub_(self.copies, parameters)
            for tensors in (self.copies, parameters, [parameter.grad for parameter in parameters]):
                torch._foreach_norm(tensors)


def get_adamw_feature(**options):
    peer_options = {name: value for name, value in options.items() if name != "ema_warmup"}
    return Feature("AdamW", "adamw", options, [partial(FusedAdamW, **peer_options)])


FEATURES = {
    "AdamW": get_adamw_feature(),
    "clipping": get_adamw_feature(max_grad_norm=1.0),
    "EMA": get_adamw_feature(ema_decay=0.999, ema_warmup=True),
    "track_norms": get_adamw_feature(track_norms=True),
    # No fused optimizer has cautious weight decay, so the baseline does less.
    "cautious decay": Feature("AdamW", "adamw", {"cautious_weight_decay": True}, [FusedAdamW]),
    "NAdam": Feature(
        "NAdam", "nadam", {}, [partial(torch.optim.NAdam, foreach=mode) for mode in (False, True)]
    ),
    "Adafactor": get_oracle_feature("Adafactor", "adafactor"),
    "LAMB": get_oracle_feature("LAMB", "lamb"),
    "StableAdamW": get_oracle_feature("StableAdamW", "stable_adamw"),
    "Prodigy": get_oracle_feature("Prodigy", "prodigy"),
    "AdEMAMix": get_oracle_feature("AdEMAMix", "ademamix"),
    "ASGD": get_oracle_feature("ASGD", "asgd"),
    "Muon": Feature("Muon", "muon", {}, [Float32Muon]),
    "NorMuon": Feature("NorMuon", "normuon", {}, [Float32Muon]),
    "SOAP": Feature("SOAP", "soap", {}, [partial(create_peer, "pytorch_optimizer", "SOAP")], SOAP_PERIOD),
}
