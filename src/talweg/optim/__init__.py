"""A drop-in replacement for `torch.optim`. Names that talweg does not implement are forwarded to torch."""

from typing import Any

import torch.optim
from torch.optim import LBFGS, Optimizer, lr_scheduler, swa_utils

from talweg.optim.adafactor import Adafactor
from talweg.optim.ademamix import AdEMAMix
from talweg.optim.averaged_sgd import ASGD
from talweg.optim.classes import (
    NAG,
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    CountScaled,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
)
from talweg.optim.custom import from_rule
from talweg.optim.forwarding import forward_submodules
from talweg.optim.lamb import LAMB
from talweg.optim.lion import Lion
from talweg.optim.matrix import SOAP, Muon, NorMuon
from talweg.optim.prodigy import Prodigy
from talweg.optim.schedule_free import ScheduleFreeAdamW
from talweg.optim.sparse import SparseAdam
from talweg.optim.stable_adamw import StableAdamW

__all__ = [
    "ASGD",
    "LAMB",
    "LBFGS",
    "NAG",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "CountScaled",
    "Lion",
    "Muon",
    "NAdam",
    "NorMuon",
    "Optimizer",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Rprop",
    "ScheduleFreeAdamW",
    "SparseAdam",
    "StableAdamW",
    "from_rule",
    "lr_scheduler",
    "swa_utils",
]  # fmt: skip
__all__ += [name for name in torch.optim.__all__ if name not in __all__]

# So that imports such as `from talweg.optim.lr_scheduler import ...` work.
_SUBMODULES = forward_submodules(globals())


def __getattr__(name: str) -> Any:
    if name in torch.optim.__all__:
        return getattr(torch.optim, name)
    if name in _SUBMODULES:
        return _SUBMODULES[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
