"""Private parts of autograd, and of the tools around it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

__all__ = ["without_dispatch_modes"]


def sequence_number(node: Any) -> int:
    """Nodes run from the highest number to the lowest."""
    return int(node._sequence_nr())


def gradient_shape(node: Any, index: int) -> tuple[tuple[int, ...], torch.dtype]:
    """What the node expects as a gradient. A nested tensor has no one shape, and counts as empty."""
    metadata = node._input_metadata[index]
    return (0,) if metadata.is_nested_tensor else tuple(metadata.shape), metadata.dtype


def gradient_count(node: Any) -> int:
    return len(node._input_metadata)


def is_generated(node_type: type) -> bool:
    """Whether it is the derivative of an ATen operator, which does nothing but compute."""
    name = node_type.__name__
    return getattr(torch._C._functions, name, None) is node_type and "Backward" in name and name != "CopyBackwards"


def can_save(node_type: type) -> bool:
    return any(name.startswith("_raw_saved") for name in dir(node_type))


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def saved_tensor_hooks_are_free() -> bool:
    """False under someone else's hooks, and inside `torch.func` transforms, which forbid them."""
    hooks = torch._C._autograd
    taken = hooks._top_saved_tensors_default_hooks(True) is not None
    return hooks._saved_tensors_hooks_is_enabled() and not taken and not torch._C._are_functorch_transforms_active()  # type: ignore[attr-defined]


def is_transforming() -> bool:
    """Under `torch.func` or a dispatch mode, the tensors that a model holds may stand for others."""
    return torch._C._are_functorch_transforms_active() or is_in_torch_dispatch_mode()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def set_version(tensor: torch.Tensor, number: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))


def flop_formula(operator: str) -> Callable[..., int] | None:
    from torch.utils.flop_counter import flop_registry

    namespace, _, name = operator.partition("::")
    return flop_registry.get(getattr(getattr(torch.ops, namespace), name))
