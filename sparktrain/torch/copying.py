"""Copying a module together with whatever refers to it, so that all of that refers to the copy."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from types import CellType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from sparktrain.torch import modules, wrappers
from sparktrain.torch.rebuilding import Memo, rebuilding
from sparktrain.torch.references import References, is_code, is_users_object

Replacement = Callable[[str, torch.Tensor], torch.Tensor]
Twins = Sequence[tuple[Any, Any]]  # Each part of a module, with its copy.
_FORWARD_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
)


class Clone(NamedTuple):
    module: nn.Module
    code: dict[str, Any]
    twins: Twins


def clone(module: nn.Module, replacement: Replacement, code: Mapping[str, Any] | None = None) -> Clone:
    """A copy whose parameters and buffers hold what ``replacement`` gives for each. Tied ones stay tied.

    The copy is plain, without ``torch.compile`` wrappers. Of ``code``, the modules are copied, and whatever leads to
    a part of ``module``. The rest is shared.
    """
    code, memo = dict(code or {}), _replaced(module, replacement)
    graph = References(module, code)
    beside = graph.of_type(nn.Module, graph.below([code], lambda each: not isinstance(each, dict | nn.Module)))
    owned = graph.below([module, *beside], is_code)
    parts = _parts(graph, module, code, owned)
    copied = owned | graph.above(parts) | {id(code)}
    layers = graph.of_type(nn.Module, copied)
    compiled = [each for each in layers if wrappers.plain(each) is not each]
    with rebuilding(graph, copied, memo):
        for wrapper in sorted(compiled, key=lambda each: len(list(each.modules()))):
            memo[id(wrapper)] = inner = deepcopy(wrappers.plain(wrapper), memo)
            for name in _FORWARD_HOOKS:
                getattr(inner, name).update(deepcopy(vars(wrapper).get(name, {}), memo))
        module, code = deepcopy((module, code), memo)
    for layer in layers:
        if id(layer) in memo and wrappers.plain(layer) is layer and parametrize.is_parametrized(layer):
            wrappers.parametrize_anew(memo[id(layer)], deepcopy(type(layer).__bases__[0], memo))
    return Clone(module, code, [(graph.objects[key], memo[key]) for key in parts if key in memo])


def following(value: Any, twins: Twins) -> Any:
    """A deep copy that refers to the second of each pair where ``value`` refers to the first."""
    graph, memo = References(value), {id(first): second for first, second in twins}
    with rebuilding(graph, graph.below([value], is_code) | graph.above(memo), memo):
        return deepcopy(value, memo)


def require_no_nonlocal(twins: Twins) -> None:
    """A pickle gives each function a closure of its own, so the loss would not see what a hook assigns."""
    if any(isinstance(each, CellType) for each, _ in twins):
        raise TypeError(
            "the module and its loss share a nonlocal variable, which a pickle splits. Share a dict instead"
        )


def modules_in(value: Any) -> list[nn.Module]:
    """All the modules that it refers to."""
    return References(value).of_type(nn.Module)


def refers_to_another(value: Any, module: nn.Module) -> bool:
    """Whether it refers to a module that is built like that one, and is not frozen."""
    own, shapes = set(module.modules()), modules.trained_shapes(module)
    others = (each for each in modules_in(value) if each not in own)
    return any(
        type(each).__name__ == type(module).__name__ and modules.trained_shapes(each) == shapes for each in others
    )


def _replaced(module: nn.Module, replacement: Replacement) -> Memo:
    memo: Memo = {}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if not nn.parameter.is_lazy(tensor):
            new = replacement(name, tensor.detach())
            memo[id(tensor)] = nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new
    return memo


def _parts(graph: References, module: nn.Module, code: Any, owned: set[int]) -> set[int]:
    """What each copy needs for itself: layers, tensors, hook objects, and where hooks leave tensors for the loss."""
    parts = set(map(id, graph.of_type(nn.Module | torch.Tensor, graph.below([module], is_code))))
    classes = graph.of_type(type)
    objects = {key for key in owned if is_users_object(graph.objects[key])} - graph.below(classes)
    shared = graph.below([module]) & graph.below([code], lambda each: id(each) in parts)
    stores = {key for key in shared | owned if _is_store(graph.objects[key])}
    stores -= {id(each) for kind in classes for each in graph.children[id(kind)]}  # Those are caches and registries.
    return parts | objects | stores | (shared & graph.assigned)


def _is_store(value: Any) -> bool:
    """Whether it holds nothing but tensors, or places for them."""
    if isinstance(value, SimpleNamespace) or is_users_object(value):
        value = getattr(value, "__dict__", None)
    if not isinstance(value, dict | list | deque):
        return False
    held = value.values() if isinstance(value, dict) else value
    return all(each is None or isinstance(each, torch.Tensor) for each in held)
