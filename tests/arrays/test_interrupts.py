"""After Ctrl-C during `ArrayOptimizer.step`, the weights, the state and the step count agree."""

import itertools
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from talweg import ArrayOptimizer
from tests.arrays import parametrize_backends

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def install_default_sigint_handler():
    """A process that was started in the background ignores SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def step_with_interrupt(opt, gradients, event_index):
    """Send SIGINT at the step's `event_index`-th call or return. Return whether it had that many."""
    event_counter = itertools.count()

    def send_sigint(frame, event, argument):
        if next(event_counter) == event_index:
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(send_sigint)
        opt.step(gradients)
        sys.setprofile(None)
    except KeyboardInterrupt:
        sys.setprofile(None)
        return True
    assert next(event_counter) <= event_index, "the interrupt was lost"
    return False


@parametrize_backends
@pytest.mark.parametrize(("rule", "options"), [("sgd", {}), ("momentum", {"momentum": 1, "dampening": 1})])
def test_interrupted_step_is_either_complete_and_counted_or_not_started(rule, options, backend):
    weights = [np.zeros(2), np.zeros(2, np.float32)]  # two dtypes, so that a step runs two kernels
    gradients = [np.ones_like(weight) for weight in weights]
    opt = ArrayOptimizer(weights, rule, lr=lambda t: t, backend=backend, **options)
    opt.step(gradients)
    step_increments = set()
    for event_index in itertools.count():
        previous_steps = opt.steps
        if not step_with_interrupt(opt, gradients, event_index):
            break
        step_increments.add(opt.steps - previous_steps)
        expected = -opt.steps * (opt.steps + 1) / 2  # step t subtracts t
        assert np.concatenate(weights).tolist() == [expected] * 4
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert step_increments == {0, 1}


def make_self_interrupting_optimizer():
    def compute_lr(t):
        if t == 2:
            signal.raise_signal(signal.SIGINT)
        return 1

    return ArrayOptimizer(np.zeros(1), "sgd", lr=compute_lr)


def test_custom_sigint_handler_runs_once_after_the_step():
    opt = make_self_interrupting_optimizer()
    steps_at_signal = []
    signal.signal(signal.SIGINT, lambda number, frame: steps_at_signal.append(opt.steps))
    for _ in range(3):
        opt.step([1])
    assert steps_at_signal == [2]


def test_ignored_sigint_stays_ignored():
    opt = make_self_interrupting_optimizer()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for _ in range(3):
        opt.step([1])
    assert (opt.steps, signal.getsignal(signal.SIGINT)) == (3, signal.SIG_IGN)


def test_step_works_outside_the_main_thread():
    opt = ArrayOptimizer(np.zeros(1), "sgd", lr=1)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(opt.step, [1]).result()
    assert (opt.steps, opt.weights[0]) == (1, -1)
