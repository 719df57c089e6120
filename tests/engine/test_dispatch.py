"""Backend selection when Triton cannot run. Availability is cached, so each test starts a new process."""

import re

import pytest

from tests.subprocesses import run_python

pytest.importorskip("torch")

CREATE_PARAMETER = """
import torch
from talweg import optim

param = torch.zeros(4, requires_grad=True)
param.grad = torch.ones(4)
"""
STEP_WITH_TRITON = """
try:
    optim.SGD([param], backend="triton").step()
except ValueError as error:
    print(error)
assert param.tolist() == [0, 0, 0, 0]
"""
# Only the reported device is mocked. That is enough for `plan`, which runs no kernel.
PRINT_PLAN_ON_MOCKED_MPS = """
optimizer = optim.SGD([param])
torch.Tensor.device = torch.device("mps:0")
torch.Tensor.is_cpu = False
print(optimizer.plan())
"""


def test_triton_backend_on_cpu_raises_without_interpreter():
    error = run_python("-c", CREATE_PARAMETER + STEP_WITH_TRITON, TRITON_INTERPRET="0")
    assert re.match(r"parameter 0 cannot run with backend='triton': .*only with TRITON_INTERPRET=1", error)


def test_auto_backend_falls_back_to_eager_on_device_that_triton_does_not_support():
    plan = run_python("-c", CREATE_PARAMETER + PRINT_PLAN_ON_MOCKED_MPS, TRITON_INTERPRET="0")
    assert re.match(r"eager: 1 tensor, 4 elements \(.*needs an NVIDIA GPU, and mps:0 is not one\)", plan)
