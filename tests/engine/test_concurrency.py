"""Steps from several threads and from a forked process, and the effect of steps on the process."""

import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from talweg import optim
from tests.helpers import (
    assert_bitwise_equal,
    clone_parameters,
    make_parameters,
    run_steps,
)

pytestmark = pytest.mark.cpu


def test_separate_optimizers_in_two_threads_match_sequential_run():
    initial_params = make_parameters((200_000,), (7,))

    def train_with_eps(eps):
        params = clone_parameters(initial_params)
        run_steps(optim.Adam(params, eps=eps, amsgrad=True, maximize=True), 10)
        return params

    eps_values = [1e-3, 1.0]
    with ThreadPoolExecutor(2) as executor:
        concurrent_results = list(executor.map(train_with_eps, eps_values))
    assert_bitwise_equal(concurrent_results, [train_with_eps(eps) for eps in eps_values])


def test_concurrent_steps_of_one_optimizer_lose_no_update():
    param = torch.zeros(200_000, requires_grad=True)
    param.grad = torch.ones(200_000)
    optimizer = optim.SGD([param], lr=1.0)
    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(optimizer.step) for _ in range(200)]
    for future in futures:
        future.result()  # Raises if the step raised.
    assert (param == -200).all()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_forked_process_steps_inherited_and_new_optimizers(set_thread_count):
    set_thread_count(2)
    param = torch.zeros(400_000, requires_grad=True)
    param.grad = torch.ones(400_000)
    inherited_optimizer = optim.SGD([param], lr=1.0)
    inherited_optimizer.step()  # Starts worker threads, which the child process does not inherit.

    def step_in_child():
        inherited_optimizer.step()
        optim.SGD([param], lr=1.0, momentum=0.9).step()
        assert (param.detach().numpy() == -3).all()  # A parallel torch operation would deadlock here.

    process = multiprocessing.get_context("fork").Process(target=step_in_child)
    process.start()
    process.join(timeout=30)
    process.kill()
    assert process.exitcode == 0


def test_memory_does_not_grow_over_100_000_steps():
    params = make_parameters((10,), (3,))
    optimizer = run_steps(optim.AdamW(params, max_grad_norm=1.0), 2)

    def step_with_changing_inputs(step_count):
        for step in range(step_count):
            optimizer.param_groups[0]["lr"] = 1 / (step + 1000)
            params[1].grad = torch.ones(3) if step % 7 else None
            optimizer.step()

    step_with_changing_inputs(1000)  # Fills the caches.
    initial_block_count = sys.getallocatedblocks()
    step_with_changing_inputs(100_000)
    assert sys.getallocatedblocks() - initial_block_count < 500
    assert optimizer.state[params[0]]["step"] == 101_002
    assert optimizer.plan().builds == 1


def test_step_does_not_enable_flush_to_zero_in_torch_threads(set_thread_count):
    set_thread_count(2)
    run_steps(optim.Adam(make_parameters((200_000,))), 1)
    subnormals = torch.full((200_000,), 1e-40)
    assert (subnormals * 2).view(torch.int32).all()
