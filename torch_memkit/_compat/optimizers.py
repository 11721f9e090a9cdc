"""Private parts of optimizers and of DDP."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

OnLoad = Callable[[torch.Tensor, torch.Tensor], None]

_CAST = "_process_value_according_to_param_policy"
_torchs_cast = vars(torch.optim.Optimizer)[_CAST]
_listeners: list["weakref.WeakMethod[OnLoad]"] = []


def hear_of_loaded_state(method: OnLoad) -> Callable[[], None]:
    """`method` gets each weight with each new tensor that `load_state_dict` makes for it, by a cast or a move.

    An optimizer cannot be found before its first step, and resuming comes before that. The result ends it.
    """
    listener = weakref.WeakMethod(method)
    _listeners.append(listener)
    setattr(torch.optim.Optimizer, _CAST, staticmethod(_cast))

    def end() -> None:
        _listeners[:] = [other for other in _listeners if other is not listener]
        if not _listeners:
            setattr(torch.optim.Optimizer, _CAST, _torchs_cast)

    return end


def _cast(weight: torch.Tensor, given: Any, *args: Any, **kwargs: Any) -> Any:
    value = _torchs_cast(weight, given, *args, **kwargs)
    if value is not given:
        for method in filter(None, (listener() for listener in _listeners)):
            method(weight, value)
    return value
