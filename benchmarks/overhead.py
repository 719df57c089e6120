"""Time AdamW's overheads in training against torch's fused AdamW: python -m benchmarks.overhead [MODEL ...]

Each case takes an optimizer factory and parameters. It returns the function to time, or a
`(setup, function)` pair.
"""

import copy
import sys
import time
from functools import partial
from itertools import cycle

import torch

from benchmarks.baselines import assign_gradients, make_parameters
from benchmarks.timing import measure_speedup, print_header, print_row, time_interleaved
from talweg import optim
from talweg.backends.llvm import jit

FACTORIES = {"talweg": optim.AdamW, "torch": partial(torch.optim.AdamW, fused=True)}


def create_and_step(factory, parameters):
    optimizer = factory(parameters)
    optimizer.step()
    return optimizer


def make_gradient_setup(parameters, *gradient_lists):
    """Return a function that assigns the next of `gradient_lists` on each call, cyclically."""
    iterator = cycle(gradient_lists)
    return lambda: assign_gradients(parameters, next(iterator))


def make_one_group_per_tensor(parameters):
    return [{"params": [parameter]} for parameter in parameters]


def prepare_new_gradients(factory, parameters):
    gradient_lists = [[parameter.grad.clone() for parameter in parameters] for _ in range(2)]
    return make_gradient_setup(parameters, *gradient_lists), create_and_step(factory, parameters).step


def prepare_missing_gradients(factory, parameters):
    gradient_lists = [
        [None if index % 3 == remainder else parameter.grad for index, parameter in enumerate(parameters)]
        for remainder in (1, 2)
    ]
    return make_gradient_setup(parameters, *gradient_lists), create_and_step(factory, parameters).step


def prepare_scheduler(factory, parameters):
    optimizer = factory(parameters)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=10**6)
    optimizer.step()
    return scheduler.step, optimizer.step


def prepare_groups(factory, parameters):
    return create_and_step(factory, make_one_group_per_tensor(parameters)).step


def prepare_scheduler_and_groups(factory, parameters):
    return prepare_scheduler(factory, make_one_group_per_tensor(parameters))


def prepare_from_rule(factory, parameters):
    if factory is optim.AdamW:
        factory = optim.from_rule("adamw")
    return create_and_step(factory, parameters).step


def prepare_zero_grad(factory, parameters):
    setup = make_gradient_setup(parameters, [parameter.grad for parameter in parameters])
    return setup, create_and_step(factory, parameters).zero_grad


def clone_state_tensors(state_dict):
    cloned = {}
    for index, state in state_dict["state"].items():
        cloned[index] = {key: tensor.clone() for key, tensor in state.items()}
    return state_dict | {"state": cloned}


def prepare_load_state_dict(factory, parameters):
    optimizer = create_and_step(factory, parameters)
    state_dict = copy.deepcopy(optimizer.state_dict())
    if factory is optim.AdamW:
        return lambda: optimizer.load_state_dict(state_dict)
    # talweg copies the loaded tensors and torch aliases them, so torch's time must include a copy.
    return lambda: optimizer.load_state_dict(clone_state_tensors(state_dict))


CASES = {
    "step, new gradients": prepare_new_gradients,
    "step, a changing third missing": prepare_missing_gradients,
    "step, OneCycleLR": prepare_scheduler,
    "step, a group per tensor": prepare_groups,
    "step, both of those": prepare_scheduler_and_groups,
    "step, `from_rule`": prepare_from_rule,
    "`zero_grad`": prepare_zero_grad,
    "construction": lambda factory, parameters: partial(factory, parameters),
    "construction and a step": lambda factory, parameters: partial(create_and_step, factory, parameters),
    "`state_dict`": lambda factory, parameters: create_and_step(factory, parameters).state_dict,
    "`load_state_dict`": prepare_load_state_dict,
}


def measure_case(prepare_call, model):
    calls = [prepare_call(factory, make_parameters(model)) for factory in FACTORIES.values()]
    return measure_speedup(*calls, seconds=0.15, rounds=5)


def measure_compile_milliseconds(model):
    """Return how much longer a step takes when it compiles its kernel and builds its tables."""
    parameters = make_parameters(model)
    optimizer = optim.AdamW(parameters)
    optimizer.load_state_dict(create_and_step(optim.AdamW, parameters).state_dict())
    jit.compile_kernel.cache_clear()
    durations = []
    for _ in range(2):
        start = time.perf_counter()
        optimizer.step()
        durations.append(time.perf_counter() - start)
    return 1e3 * (durations[0] - durations[1])


def report_subnormal_slowdown():
    """Compare steps 50 and 5,000 when 80% of the gradient is zero, so that moments decay to subnormals."""
    print_header("mlp, 80% zero gradients", "step 50", "step 5,000")
    for name, factory in FACTORIES.items():
        calls = {}
        for step_count in (50, 5000):
            parameters = make_parameters("mlp")
            optimizer = create_and_step(factory, parameters)
            for parameter in parameters:
                parameter.grad *= torch.rand_like(parameter) < 0.2
            for _ in range(step_count):
                optimizer.step()
            calls[step_count] = optimizer.step
        times = time_interleaved(calls, seconds=0.02)
        print_row(name, *(f"{microseconds:.0f} µs" for microseconds in times.values()))


def main(models):
    print_header("AdamW against `fused=True`", *models)
    for label, prepare_call in CASES.items():
        print_row(label, *(measure_case(prepare_call, model) for model in models))
    print_row(
        "first step's extra time", *(f"{measure_compile_milliseconds(model):.0f} ms" for model in models)
    )
    report_subnormal_slowdown()


if __name__ == "__main__":
    main(sys.argv[1:] or ["one", "tiny", "lora", "many", "resnet50"])
