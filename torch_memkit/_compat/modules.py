"""Private parts of `nn.Module`, and of what compiles one."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

from torch_memkit._compat.patches import assigned

F = TypeVar("F", bound=Callable[..., object])
Call = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# What `copy`, `pickle` and `nn.DataParallel` call. They look on the instance first.
COPYING_METHODS = tuple(n for n in ("__getstate__", "_replicate_for_data_parallel") if hasattr(torch.nn.Module, n))
# What `to`, `cuda`, `half` and the like call, on each submodule.
CONVERTING_METHOD = torch.nn.Module._apply.__name__


@contextlib.contextmanager
def around_calls(around: Callable[[torch.nn.Module, Call, Args, Kwargs], object]) -> Iterator[None]:
    """`around` gets each module that is called, the method that runs its hooks and its `forward`, and the arguments.

    It gets no call that torch.compile is tracing, or could begin to trace.
    """
    original, is_open = torch.nn.Module._call_impl, True

    def _call_impl(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not is_open or eval_frame.get_eval_frame_callback() is not None:
            return original(self, *args, **kwargs)
        return around(self, original, args, kwargs)

    actions = eval_frame._FrameAction
    eval_frame.set_code_exec_strategy(_call_impl.__code__, eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    try:
        with assigned(torch.nn.Module, "_call_impl", _call_impl):
            yield
    finally:
        is_open = False


def before_converting(prepare: Callable[[torch.nn.Module], None]) -> contextlib.AbstractContextManager[None]:
    """`prepare` gets each module whose own tensors `to` or the like is about to convert."""
    original = torch.nn.Module._apply

    @functools.wraps(original)
    def convert(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        prepare(module)
        return original(module, *args, **kwargs)

    return assigned(torch.nn.Module, CONVERTING_METHOD, convert)


def around_loading(around: Call) -> contextlib.AbstractContextManager[None]:
    """`around` gets the module, its `load_state_dict`, and the arguments."""
    original = torch.nn.Module.load_state_dict

    @functools.wraps(original)
    def load(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return around(module, functools.partial(original, module), *args, **kwargs)

    return assigned(torch.nn.Module, "load_state_dict", load)


def is_wrapper(module: torch.nn.Module) -> bool:
    """Whether it only distributes or compiles the model inside it."""
    is_parallel = isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel)
    return is_parallel or "_orig_mod" in module._modules


def runs_while_compiling(function: F) -> F:
    """As `torch.compiler.assume_constant_result`, which would import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
