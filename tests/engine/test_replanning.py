"""What a plan survives: first gradients, autocast and tracing, and what it releases."""

import gc
import weakref

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import Parameter
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from talweg import optim
from tests.helpers import clone_parameters, make_parameters


@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5})])
@pytest.mark.parametrize("requires_grad", [True, False])
def test_first_gradients_allocate_state_without_a_new_plan(name, options, requires_grad, backend):
    params = make_parameters(*[(3, 2)] * 12)
    expected = clone_parameters(params)
    for param in params:
        param.requires_grad_(requires_grad)
    optimizer = getattr(optim, name)(params, lr=0.1, backend=backend, **options)
    reference = getattr(torch.optim, name)(expected, lr=0.1, **options)
    for indices in [*([index] for index in range(10)), [2, 5, 10], [2, 5, 10], [2, 5, 10], [0, 1], []]:
        for index, (param, reference_param) in enumerate(zip(params, expected)):
            param.grad = reference_param.grad = torch.randn(2, 3).T if index in indices else None
        optimizer.step()
        reference.step()
        assert len(optimizer.state) == len(reference.state)
    assert_close(params, expected)
    assert optimizer.plan().builds == (1 if requires_grad else 2)


def test_invalid_first_gradient_leaves_no_state_behind():
    params = make_parameters((2,), (2,), (2,))
    optimizer = optim.Adam(params)
    params[0].grad = torch.ones(2)
    optimizer.step()
    params[1].grad, params[2].grad = torch.ones(2), torch.ones(2)
    params[2].grad.data = torch.ones(3)
    with pytest.raises(ValueError, match="parameter 2 has shape"):
        optimizer.step()
    assert list(optimizer.state) == params[:1]
    assert optimizer.state[params[0]]["step"] == 1


def test_weight_that_moved_before_its_first_gradient_is_updated_at_its_new_address():
    params = make_parameters((2,), (2,))
    optimizer = optim.SGD(params, lr=1)
    params[0].grad = torch.ones(2)
    optimizer.step()
    params[1].data = torch.zeros(2)
    params[1].grad = torch.ones(2)
    optimizer.step()
    assert params[1].tolist() == [-1, -1]


def test_replaced_parameters_are_released():
    optimizer = optim.SGD([Parameter(torch.ones(8))], momentum=0.9)
    params, references = optimizer.param_groups[0]["params"], []
    for _ in range(10):
        params[0].grad = torch.ones(8)
        optimizer.step()
        references.append(weakref.ref(params[0]))
        state = optimizer.state.pop(params[0])
        params[0] = Parameter(torch.ones(8))
        optimizer.state[params[0]] = state
    gc.collect()
    assert [reference() for reference in references[:-1]] == [None] * 9


def test_autocast_and_inference_mode_do_not_rebuild_the_plan():
    (param,) = make_parameters((4,))
    param.grad = torch.ones(4)
    optimizer = optim.Adam([param])
    for context in [torch.autocast(param.device.type), torch.enable_grad(), torch.inference_mode()] * 2:
        with context:
            optimizer.step()
    assert optimizer.plan().builds == 1


@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "fake"}])
def test_make_fx_records_the_update(options, backend):
    def apply_step(weight, gradient):
        weight.grad = gradient
        optim.Lion([weight], lr=0.5, betas=(0, 0), backend=backend).step()
        return weight

    graph = make_fx(apply_step, **options)(torch.ones(3), torch.ones(3))
    assert_close(graph(torch.ones(3), -torch.ones(3)), torch.full((3,), 1.5))


def test_dispatch_mode_selects_the_eager_backend_until_it_ends():
    (param,) = make_parameters((4,))
    param.grad = torch.ones(4)
    optimizer = optim.Adam([param])
    with FlopCounterMode(display=False):
        optimizer.step()
    assert optimizer.plan().backends == {"eager"}
    optimizer.step()
    assert "eager" not in optimizer.plan().backends
    assert optimizer.state[param]["step"] == 2
