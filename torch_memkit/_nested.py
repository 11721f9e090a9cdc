"""Walking tensors, modules and any nesting of sequences and mappings of them.

Pytree is not used: it treats a mapping that it does not know, such as transformers' BatchEncoding, as a leaf.
"""

import copy
import itertools
from collections import UserString
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any, TypeVar, cast

import torch

from torch_memkit import _compat

T = TypeVar("T")

_DEEPEST = 200
_FLAT = (str, bytes, bytearray, memoryview, range, UserString)


def leaves(obj: Any) -> Iterator[torch.Tensor | torch.nn.Module]:
    """The tensors and modules in `obj`, each once."""
    return _leaves(obj, {}, 0)


def dense_tensors(obj: Any) -> Iterator[torch.Tensor]:
    """The tensors that hold the bytes of `obj`: those inside modules, wrapper subclasses and sparse tensors too."""
    for leaf in leaves(obj):
        if isinstance(leaf, torch.nn.Module):
            yield from dense_tensors(module_tensors(leaf))
        elif (inner := _compat.inner_tensors(leaf)) is not None:
            yield from dense_tensors(inner)
        else:
            yield from _compat.sparse_parts(leaf) or [leaf]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a shape, strides and one storage are all there is to `tensor`."""
    special = tensor.is_nested or tensor.is_quantized or _compat.inner_tensors(tensor) is not None
    return tensor.layout == torch.strided and not special


def module_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    """Parameters, their gradients, buffers, and tensors kept as plain attributes."""
    gradients = (parameter.grad for parameter in module.parameters() if parameter.is_leaf)
    attributes = (value for child in module.modules() for value in vars(child).values())
    found = itertools.chain(module.parameters(), gradients, module.buffers(), attributes)
    return [tensor for tensor in found if isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor)]


def map_tensors(
    convert: Callable[[torch.Tensor], torch.Tensor], obj: T, other: Callable[[Any], Any] | None = None
) -> T:
    """`obj` with each tensor converted once. Containers are copied if they change; modules change in place.

    `other` may convert anything else, or return NotImplemented.
    """
    return cast(T, _Mapper(convert, other).visit(obj, 0))


# No recursive closures here: they form cycles, which would keep the tensors alive until the next collection.
# Both walks hold on to what they have seen, because a container may make its items on demand, and ids are reused.
def _leaves(item: Any, seen: dict[int, Any], depth: int) -> Iterator[torch.Tensor | torch.nn.Module]:
    is_leaf = isinstance(item, torch.Tensor | torch.nn.Module)
    if not (is_leaf or _is_container(item)) or id(item) in seen:
        return
    seen[id(item)] = item
    if is_leaf:
        yield item
        return
    for child in _children(item, depth):
        yield from _leaves(child, seen, depth + 1)


class _Mapper:
    def __init__(self, convert: Callable[[torch.Tensor], torch.Tensor], other: Callable[[Any], Any] | None) -> None:
        self._convert = convert
        self._other = other
        self._done: dict[int, tuple[Any, Any]] = {}

    def visit(self, item: Any, depth: int) -> Any:
        if id(item) not in self._done:
            self._done[id(item)] = (item, self._rebuild(item, depth))
        return self._done[id(item)][1]

    def _rebuild(self, item: Any, depth: int) -> Any:
        if isinstance(item, torch.Tensor):
            return self._convert(item)
        if isinstance(item, torch.nn.Module):
            _compat.apply_to_module(item, self._convert)
            return item
        if self._other is not None and (converted := self._other(item)) is not NotImplemented:
            return converted
        if not _is_container(item):
            return item
        old = _children(item, depth)
        new = [self.visit(child, depth + 1) for child in old]
        return item if all(a is b for a, b in zip(old, new, strict=True)) else _refill(item, new)


def _is_container(item: Any) -> bool:
    return isinstance(item, Mapping | Sequence) and not isinstance(item, _FLAT)


def _children(container: Any, depth: int) -> list[Any]:
    if depth >= _DEEPEST:
        raise ValueError(f"the object is nested more than {_DEEPEST} levels deep, or contains itself.")
    return list(container.values() if isinstance(container, Mapping) else container)


def _refill(container: Any, values: list[Any]) -> Any:
    """A container of the same type and attributes, or a plain one if its type allows no other contents."""
    is_mapping = isinstance(container, Mapping)
    plain = dict(zip(container, values, strict=True)) if is_mapping else values
    try:
        if isinstance(container, MutableMapping | MutableSequence):
            clone: Any = copy.copy(container)
            # A shallow copy of a class that wraps a dict or a list shares it, and the original must not change.
            for name, inner in list(getattr(clone, "__dict__", {}).items()):
                if isinstance(inner, dict | list):
                    vars(clone)[name] = copy.copy(inner)
            for key, value in plain.items() if isinstance(plain, dict) else enumerate(plain):
                clone[key] = value
            return clone
        return type(container)(*values) if hasattr(container, "_fields") else type(container)(plain)
    except TypeError:
        return plain
