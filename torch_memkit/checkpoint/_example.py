"""Running a model on example inputs without leaving a trace. The tape undoes writes to tensors and generators."""

import contextlib
import copy
import random
import sys
from collections.abc import Iterator
from typing import Any, TypeVar, cast

import torch

from torch_memkit._compat import autograd

T = TypeVar("T")


@contextlib.contextmanager
def state_restored(model: torch.nn.Module) -> Iterator[None]:
    """Puts back Python's and NumPy's generators, rebound buffers, and the modules' public attributes."""
    with contextlib.ExitStack() as undo:
        undo.callback(torch.clear_autocast_cache)
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        for module in model.modules():
            if hasattr(module, "reshard") and hasattr(module, "unshard"):  # FSDP2 leaves its root's weights gathered.
                undo.callback(cast(Any, module).reshard)
            if any(map(torch.nn.parameter.is_lazy, [*module.parameters(False), *module.buffers(False)])):
                raise ValueError(
                    f"{type(module).__name__} has weights whose shapes are not known yet, and planning would draw "
                    "them. Run the model once first, or give no example inputs."
                )
            undo.callback(autograd.buffers_of(module).update, dict(autograd.buffers_of(module)))
            # Private attributes are left as they come: they record such things as that hooks have been installed.
            attributes = {name: value for name, value in vars(module).items() if not name.startswith("_")}
            undo.callback(vars(module).update, attributes)
            for value in attributes.values():
                if isinstance(value, list | dict | set):
                    undo.callback(_refill, value, value.copy())
        yield


def sharing_tensors(inputs: T) -> T:
    """A deep copy around the same tensors, so that a cache among the inputs is not appended to."""
    try:
        with _ShareTensors():
            return copy.deepcopy(inputs)
    except TypeError:  # Something in there, such as a lock, cannot be copied.
        return inputs


class _ShareTensors(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is torch.Tensor.__deepcopy__ else function(*args, **(kwargs or {}))


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)
