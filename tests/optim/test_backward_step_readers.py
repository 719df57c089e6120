"""`backward_step` on graphs whose backward pass runs Python code that reads the weights."""

import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from talweg import optim
from tests.helpers import assert_bitwise_equal
from tests.optim.gradient_counts import count_gradients_at

GLOBAL_STATE = types.SimpleNamespace(weight=None)


def read_without_grad_in_checkpoint(hidden, weight):
    def select_feature(hidden):
        with torch.no_grad():
            index = (hidden @ weight).argmax(1, keepdim=True)
        return hidden.sin().gather(1, index)

    return checkpoint(select_feature, hidden, use_reentrant=False) + hidden.detach() @ weight


def read_detached_in_checkpoint(hidden, weight):
    return checkpoint(lambda x: (x @ weight.detach()).tanh(), hidden, use_reentrant=False) @ weight


def read_detached_in_reentrant_checkpoint(hidden, weight):
    return checkpoint(lambda x: (x @ weight.detach()).tanh(), hidden, use_reentrant=True) @ weight


def read_detached_before_use_in_the_same_checkpoint(hidden, weight):
    return checkpoint(lambda x: (x @ weight.detach()).tanh() @ weight, hidden, use_reentrant=False)


def read_in_nested_checkpoint(hidden, weight):
    def run_outer(x):
        return checkpoint(lambda y: (y @ weight.detach()).tanh(), x.sin(), use_reentrant=False)

    return checkpoint(run_outer, hidden, use_reentrant=False) @ weight


def apply_global_weight(hidden):
    return (hidden @ GLOBAL_STATE.weight.detach()).tanh()


def read_global_in_checkpoint(hidden, weight):
    GLOBAL_STATE.weight = weight
    return checkpoint(apply_global_weight, hidden, use_reentrant=False) @ weight


def pass_as_checkpoint_argument(hidden, weight):
    return checkpoint(lambda x, w: (x @ x.T @ x).tanh() + w[0], hidden, weight, use_reentrant=False)


def use_in_two_reentrant_checkpoints(hidden, weight):
    for _ in range(2):
        hidden = checkpoint(lambda x: (x @ weight).tanh(), hidden, use_reentrant=True)
    return hidden @ weight


def keep_in_context_attribute(hidden, weight):
    class FrozenLinear(torch.autograd.Function):
        @staticmethod
        def forward(context, hidden, weight):
            context.tensors = {"weight": weight}
            return hidden @ weight

        @staticmethod
        def backward(context, gradient):
            return gradient @ context.tensors["weight"].T, None

    return FrozenLinear.apply(hidden, weight.detach()).tanh() @ weight


def capture_in_backward_closure(hidden, weight):
    class Feedback(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: gradient @ weight)

    return Feedback.apply(hidden).tanh() @ weight


def return_weight_as_gradient(hidden, weight):
    class ReturnWeight(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: weight.detach()[:4])

    return ReturnWeight.apply(hidden) @ weight


def run_nested_backward(hidden, weight):
    class Nested(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())

        @staticmethod
        def backward(context, gradient):
            with torch.enable_grad():
                weight.square().sum().backward()
            return gradient

    return Nested.apply(hidden) @ weight


def pack_in_an_object(hidden, weight):
    def pack(tensor):
        return types.SimpleNamespace(tensor=tensor.detach())

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed.tensor):
        return (hidden @ weight.detach()).tanh() @ weight


def read_in_tensor_hook(hidden, weight):
    hidden.register_hook(lambda gradient: gradient @ weight.detach())
    return hidden @ weight


def read_in_node_hook(hidden, weight):
    hidden.grad_fn.register_prehook(lambda gradients: (gradients[0] @ weight.detach(),))
    return hidden @ weight


def read_gradient_in_tensor_hook(hidden, weight):
    hidden.register_hook(lambda gradient: gradient @ weight.grad)
    return hidden @ weight


def read_in_module_backward_hook(hidden, weight):
    activation = nn.Tanh()
    activation.register_full_backward_hook(lambda module, gradients, _: (gradients[0] @ weight.detach(),))
    return activation(hidden) @ weight


def read_in_hook_of_another_parameter(hidden, weight):
    first_parameter = hidden.grad_fn.next_functions[1][0].variable
    first_parameter.register_hook(lambda gradient: gradient @ weight.detach())
    return hidden @ weight


@pytest.mark.parametrize(
    "compute_output",
    [
        read_without_grad_in_checkpoint,
        read_detached_in_checkpoint,
        read_detached_in_reentrant_checkpoint,
        read_detached_before_use_in_the_same_checkpoint,
        read_in_nested_checkpoint,
        read_global_in_checkpoint,
        pass_as_checkpoint_argument,
        use_in_two_reentrant_checkpoints,
        keep_in_context_attribute,
        capture_in_backward_closure,
        return_weight_as_gradient,
        run_nested_backward,
        pack_in_an_object,
        read_in_tensor_hook,
        read_in_node_hook,
        read_gradient_in_tensor_hook,
        read_in_module_backward_hook,
        read_in_hook_of_another_parameter,
    ],
)
def test_backward_step_matches_step(compute_output):
    results = []
    for use_backward_step in (True, False):
        torch.manual_seed(0)
        parameters = [nn.Parameter(torch.randn(8, 8) / 3) for _ in range(2)]
        optimizer = optim.SGD(parameters, lr=0.5)
        loss = compute_output(torch.randn(4, 8) @ parameters[0], parameters[1]).square().sum()
        if use_backward_step:
            optimizer.backward_step(loss)
        else:
            loss.backward()
            optimizer.step()
        results.append(parameters)
    assert_bitwise_equal(*results)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)

    def forward(self, hidden):
        return torch.tanh(self.layer(hidden))


def test_hook_that_reads_its_own_parameter_does_not_delay_the_update():
    layer = nn.Linear(3, 3, bias=False)
    weight = layer.weight
    weight.register_hook(lambda gradient: gradient + weight.detach())
    inputs = torch.ones(2, 3, requires_grad=True) * 1
    gradient_counts = count_gradients_at(inputs, [weight])
    optim.SGD(layer, lr=1).backward_step(layer(inputs).sum())
    assert gradient_counts == [0]
    torch.testing.assert_close(weight.detach(), torch.full((3, 3), -2.0))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_blocks_free_their_gradients_during_backward(use_reentrant):
    blocks = nn.ModuleList(Block() for _ in range(3))
    hidden = torch.randn(5, 2, 8, requires_grad=True)
    gradient_counts = count_gradients_at(hidden, list(blocks[1:].parameters()))
    for block in blocks:
        hidden = checkpoint(block, hidden, use_reentrant=use_reentrant)
    optimizer = optim.Adam(blocks)
    optimizer.backward_step(hidden.square().sum())
    assert gradient_counts == [0]
    assert [state["step"].item() for state in optimizer.state.values()] == [1] * len(
        list(blocks.parameters())
    )


def test_checkpointed_hugging_face_model_frees_its_gradients_and_matches_step():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=20, hidden_size=8, intermediate_size=16, num_hidden_layers=3, num_attention_heads=2
    )
    results = []
    for use_backward_step in (True, False):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config)
        model.gradient_checkpointing_enable()
        tokens = torch.randint(20, (2, 6))
        embeddings = model.model.embed_tokens(tokens)
        gradient_counts = count_gradients_at(embeddings, list(model.model.layers[1:].parameters()))
        loss = model(inputs_embeds=embeddings, labels=tokens, use_cache=False).loss
        optimizer = optim.SGD(model, lr=0.5)
        if use_backward_step:
            optimizer.backward_step(loss)
            assert gradient_counts == [0]
        else:
            loss.backward()
            optimizer.step()
        results.append(model.state_dict())
    assert_bitwise_equal(*results)
