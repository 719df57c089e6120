"""Time AdamW and RMSprop against other libraries and against memory bandwidth.

    python -m benchmarks.libraries [MODEL ...]

Libraries that are not installed are omitted: pip install optax heavyball deepspeed ninja
"""

import argparse
import importlib.util
from functools import partial

import torch

from benchmarks.baselines import (
    TORCH_MODES,
    assign_gradients,
    make_parameters,
    make_talweg_optimizer,
    make_torch_optimizer,
    supports_torch_mode,
)
from benchmarks.models import DEFAULT_MODELS
from benchmarks.timing import print_header, print_row, time_interleaved


def make_talweg_step(class_name, parameters):
    return make_talweg_optimizer(class_name, parameters).step


def make_torch_step(class_name, parameters, mode):
    if not supports_torch_mode(class_name, mode):
        return None
    return make_torch_optimizer(class_name, parameters, mode).step


def make_compiled_step(class_name, parameters):
    torch.compiler.reset()
    return torch.compile(getattr(torch.optim, class_name)(parameters).step)


def make_optax_step(class_name, parameters):
    import jax
    import optax

    transformation = getattr(optax, class_name.lower())(1e-3)
    weights = [jax.numpy.array(parameter.detach()) for parameter in parameters]
    gradients = [jax.numpy.array(parameter.grad) for parameter in parameters]
    state = transformation.init(weights)

    @partial(jax.jit, donate_argnums=(0, 1))
    def apply_update(weights, state, gradients):
        updates, state = transformation.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state

    def run_step():
        nonlocal weights, state
        weights, state = jax.block_until_ready(apply_update(weights, state, gradients))

    return run_step


def make_heavyball_step(class_name, parameters):
    import heavyball

    torch.compiler.reset()
    optimizer = getattr(heavyball, class_name)(parameters)
    # HeavyBall's step sets the gradients to None, so each call needs them assigned again.
    setup = partial(assign_gradients, parameters, [parameter.grad for parameter in parameters])
    return setup, optimizer.step


def make_deepspeed_step(class_name, parameters):
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return DeepSpeedCPUAdam(parameters, weight_decay=0.01).step if class_name == "AdamW" else None


def make_bandwidth_step(class_name, parameters):
    """Return a lower bound: simple in-place operations that read and write as many bytes as the step."""
    element_count = sum(parameter.numel() for parameter in parameters)
    weight = torch.ones(element_count)
    gradient = torch.ones(element_count)
    states = [torch.ones(element_count) for _ in range(2 if class_name == "AdamW" else 1)]

    def run_step():
        weight.add_(gradient)
        for state in states:
            state.neg_()

    return run_step


OPTIONAL_LIBRARIES = {
    "optax": make_optax_step,
    "heavyball": make_heavyball_step,
    "deepspeed": make_deepspeed_step,
}
STEP_FACTORIES = {
    "talweg": make_talweg_step,
    **{f"torch {mode}": partial(make_torch_step, mode=mode) for mode in TORCH_MODES},
    "torch.compile": make_compiled_step,
    **{name: factory for name, factory in OPTIONAL_LIBRARIES.items() if importlib.util.find_spec(name)},
    "memory limit": make_bandwidth_step,
}
"""Each factory returns the call to time, or None if the library lacks the class."""


def time_libraries(class_name, model, libraries):
    calls = {name: STEP_FACTORIES[name](class_name, make_parameters(model)) for name in libraries}
    return time_interleaved({name: call for name, call in calls.items() if call is not None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(DEFAULT_MODELS))
    parser.add_argument("--libraries", nargs="+", default=list(STEP_FACTORIES), choices=STEP_FACTORIES)
    args = parser.parse_args()
    for class_name in ("AdamW", "RMSprop"):
        print_header(f"{class_name}, µs", *args.libraries)
        for model in args.models:
            times = time_libraries(class_name, model, args.libraries)
            print_row(model, *(f"{times[name]:,.0f}" if name in times else "" for name in args.libraries))


if __name__ == "__main__":
    main()
