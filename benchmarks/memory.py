"""Measure the peak memory of AdamW training, on Linux: python -m benchmarks.memory

Each configuration runs in its own process. The model has 48 square layers of width 2048 and the batch has
one sample, so activation memory is negligible.
"""

import multiprocessing
import re
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.timing import print_header, print_row
from talweg import optim

LAYER_COUNT = 48
WIDTH = 2048


class Configuration(NamedTuple):
    dtype: torch.dtype
    options: dict
    optimizer_class: type = optim.AdamW
    use_backward_step: bool = False


STATE_8BIT = {"state_dtype": "8bit"}
CONFIGURATIONS = {
    "torch, float32": Configuration(torch.float32, {"fused": True}, torch.optim.AdamW),
    "float32": Configuration(torch.float32, {}),
    "float32, 8-bit state": Configuration(torch.float32, STATE_8BIT),
    "bfloat16": Configuration(torch.bfloat16, {}),
    "bfloat16, master weights, 8-bit state": Configuration(
        torch.bfloat16, STATE_8BIT | {"master_weights": True}
    ),
    "bfloat16, 8-bit state": Configuration(torch.bfloat16, STATE_8BIT),
    "the same, `backward_step`": Configuration(torch.bfloat16, STATE_8BIT, use_backward_step=True),
}


def read_status_bytes(field):
    """Read a memory size from /proc/self/status, which lists them in KiB."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", status)[1])


def train_model(width, configuration):
    dtype = configuration.dtype
    layers = [torch.nn.Linear(width, width, bias=False, dtype=dtype) for _ in range(LAYER_COUNT)]
    model = torch.nn.Sequential(*layers)
    optimizer = configuration.optimizer_class(model.parameters(), **configuration.options)
    for _ in range(3):
        loss = model(torch.ones(1, width, dtype=dtype)).sum()
        if configuration.use_backward_step:
            optimizer.backward_step(loss)
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    optimizer.state_dict()


def measure_bytes_per_parameter(configuration):
    train_model(64, configuration)  # warm-up: loads the libraries and compiles the kernel
    initial_bytes = read_status_bytes("VmRSS")
    train_model(WIDTH, configuration)
    return (read_status_bytes("VmHWM") - initial_bytes) / (LAYER_COUNT * WIDTH**2)


def main():
    print_header("weights, gradients and state", "bytes per parameter")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for label, configuration in CONFIGURATIONS.items():
            print_row(label, f"{pool.apply(measure_bytes_per_parameter, [configuration]):.2f}")


if __name__ == "__main__":
    main()
