"""Deciding which of a module's parameters a matrix rule updates, and which AdamW updates.

Shape alone cannot tell an embedding or an output head from a hidden matrix, so the decision uses the type
and the name of the layer that owns each parameter.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum

from torch import Tensor, nn

from talweg.engine.param_groups import Group

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LAYERS = (nn.Linear, *_CONVOLUTIONS)
_HEAD_NAME = re.compile(r"(\w+_)?head(_dist)?|heads|classifier|score|qa_outputs|unembed\w*")
_EMBEDDING_NAME = re.compile(r"emb(ed|$|_)|(^|_)pos(ition\w*)?($|_)|token|table|^w[tp]e$", re.IGNORECASE)
_MATRIX_NAME = re.compile(r"weight|proj|kernel|^w(\d*|[a-z]|_\w+)$|^lora_|^original\d*$", re.IGNORECASE)
_OPTIONS_BY_FIT: dict[tuple[bool, ...], Group] = {
    (True, True): {},
    (True, False): {"sides": "left"},
    (False, True): {"sides": "right"},
    (False, False): {"use_muon": False},
}


class Role(Enum):
    """What a parameter is in its model. If tied parameters have several roles, the first one listed wins."""

    EMBEDDING = "embedding"
    HEAD = "output head"
    VECTOR = "vector"
    DEPTHWISE = "depthwise convolution"
    COMPLEX = "complex tensor"
    OTHER = "not a linear or convolution weight"
    EXPERTS = "stack of expert matrices"
    CONVOLUTION = "hidden convolution"
    MATRIX = "hidden matrix"

    @property
    def use_muon(self) -> bool:
        return self in (Role.EXPERTS, Role.CONVOLUTION, Role.MATRIX)


def create_param_groups(module: nn.Module) -> list[Group]:
    """Return the non-empty groups among: matrices, expert stacks, other tensors, and vectors."""
    matrices: Group = {"params": [], "use_muon": True}
    others: Group = {"params": [], "use_muon": False}
    experts: Group = {"params": [], "use_muon": True, "stacked": True}
    vectors: Group = {"params": [], "use_muon": False, "weight_decay": 0.0}
    special_groups = {Role.EXPERTS: experts, Role.VECTOR: vectors}
    for parameter, role in assign_roles(module).items():
        special_groups.get(role, matrices if role.use_muon else others)["params"].append(parameter)
    return [group for group in (matrices, experts, others, vectors) if group["params"]]


def split_by_sides(group: Group) -> list[Group]:
    """Split a group of SOAP by which sides of each matrix are within its `max_precondition_dim`."""
    if group["use_muon"] is False:
        return [group]
    if group["params"] and all(parameter.ndim < 2 for parameter in group["params"]):
        group["use_muon"] = False
        return [group]
    indices_by_fit: dict[tuple[bool, ...], list[int]] = {}
    for index, parameter in enumerate(group["params"]):
        shape = parameter.shape if parameter.ndim >= 2 else (1, 1)
        sizes = shape[-2:] if group.get("stacked") else (shape[0], math.prod(shape[1:]))
        fits = tuple(size <= group["max_precondition_dim"] for size in sizes)
        indices_by_fit.setdefault(fits, []).append(index)
    if indices_by_fit.keys() <= {(True, True)}:
        return [group]
    groups = []
    for fits, indices in indices_by_fit.items():
        part = group | _OPTIONS_BY_FIT[fits]
        for key in group.keys() & {"params", "param_names"}:
            part[key] = [group[key][index] for index in indices]
        groups += split_by_sides(part) if all(fits) else [part]
    return groups


def assign_roles(module: nn.Module) -> dict[Tensor, Role]:
    """Return the role of each parameter of `module`, in the order of `module.parameters()`."""
    head_parameters = {parameter for head in _find_heads(module) for parameter in head.parameters()}
    roles: dict[Tensor, Role] = {}
    for layer_name, layer in module.named_modules():
        for name, parameter in layer.named_parameters(recurse=False):
            role = _classify_parameter(parameter, f"{layer_name}.{name}".strip(".").split("."), layer)
            if role.use_muon and parameter in head_parameters:
                role = Role.HEAD
            roles[parameter] = min(role, roles.get(parameter, role), key=list(Role).index)
    return roles


def _classify_parameter(parameter: Tensor, path: list[str], layer: nn.Module) -> Role:
    """Return the role of a parameter of `layer`, apart from heads. `path` is its name, split at the dots."""
    if parameter.is_complex():
        return Role.COMPLEX
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return Role.EMBEDDING
    if isinstance(layer, _LAYERS) and path[-1] == "weight":
        if isinstance(layer, nn.Linear):
            return Role.MATRIX
        if layer.groups > 1 and layer.groups == layer.in_channels:
            return Role.DEPTHWISE
        is_patch_embedding = any("embed" in name for name in path)
        return Role.EMBEDDING if is_patch_embedding else Role.CONVOLUTION

    # In a container, the key is an index or an adapter's name, and the container's name says more.
    is_container = isinstance(layer, nn.ParameterList | nn.ParameterDict)
    name = "_".join(path[-2:]) if is_container else path[-1]
    if parameter.ndim < 2:
        return Role.VECTOR
    if _EMBEDDING_NAME.search(name) or "Embedding" in type(layer).__name__:
        return Role.EMBEDDING
    has_one_axis = sum(size > 1 for size in parameter.shape) < 2
    if has_one_axis or "bias" in name or "Norm" in type(layer).__name__.removeprefix("Parametrized"):
        return Role.VECTOR
    if parameter.ndim == 3 and "expert" in f"{path} {type(layer).__name__}".lower():
        return Role.EXPERTS
    if parameter.ndim == 2 and _MATRIX_NAME.search(name):
        return Role.MATRIX
    return Role.OTHER


def _find_heads(module: nn.Module) -> list[nn.Module]:
    """Return the layers that produce the model's output."""
    heads: list[nn.Module] = []
    for name, child in module.named_modules():
        for getter_name in ("get_output_embeddings", "get_classifier"):  # of transformers and timm
            if hasattr(type(child), getter_name):
                with suppress(NotImplementedError, AttributeError):
                    result = getattr(child, getter_name)()
                    heads += result if isinstance(result, tuple) else [result]
        if _HEAD_NAME.fullmatch(name.rpartition(".")[2]):
            heads += _find_last_layer(child)
    return [head for head in heads if isinstance(head, nn.Module)] or _find_last_layer(module)


def _find_last_layer(module: nn.Module) -> list[nn.Module]:
    """Return the last linear or convolution layer, or nothing if it belongs to a repeated block."""
    layers = list(_iter_layers(module, is_in_block=False))
    return [layer for layer, is_in_block in layers[-1:] if not is_in_block]


def _iter_layers(module: nn.Module, is_in_block: bool) -> Iterator[tuple[nn.Module, bool]]:
    is_peft_wrapper = hasattr(module, "base_layer") or hasattr(module, "original_module")
    if is_peft_wrapper or isinstance(module, _LAYERS):
        yield module, is_in_block
        return
    child_types = [type(child) for child in module.children()]
    for child in module.children():
        is_repeated = isinstance(module, nn.ModuleList) or (
            isinstance(module, nn.Sequential)
            and not isinstance(child, nn.Sequential)
            and child_types.count(type(child)) > 1
        )
        yield from _iter_layers(child, is_in_block or (is_repeated and not isinstance(child, _LAYERS)))
