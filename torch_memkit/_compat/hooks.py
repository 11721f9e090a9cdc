"""Global hooks that only look on, and the other private torch APIs that tracking uses."""

import contextlib
import functools
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch.nn import Module

from torch_memkit._compat.patches import surrounded

Hook = Callable[..., None]
Register = Callable[[Hook], Any]

# Runs at once if CUDA has started, and otherwise when something else starts it.
when_cuda_starts: Callable[[Callable[[], object]], None] = torch.cuda._lazy_call

without_torch_function = torch._C.DisableTorchFunction

_COMPILE_WARNING = re.escape("Using `torch.compile(module)` when there are global hooks")


def _onlooker(hook: Hook) -> Hook:
    def look_on(*args: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            hook(*args)

    return look_on


_LOOK_ON = _onlooker(print).__code__


def has_active_hooks(hooks: Mapping[int, Any]) -> bool:
    """Whether any of them does more than look on."""
    return any(getattr(hook, "__code__", None) is not _LOOK_ON for hook in hooks.values())


@contextlib.contextmanager
def looking_on(hooks: Mapping[Register, Hook]) -> Iterator[None]:
    """Register global hooks for the block, out of sight of torch.compile.

    Code that is compiled under a hook is compiled again without it, and past its limit of variants torch.compile runs
    a function eagerly, with other bits. So the hooks are off while it compiles. If it is first imported or is reset
    during the block, it sees hooks that do nothing.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(_LOOK_ON, eval_frame._FrameExecStrategy(skip, skip))
    registered = contextlib.ExitStack()

    def take_off(_: object = None) -> None:
        registered.close()

    def put_on(_: object = None) -> None:
        take_off()
        for register, hook in hooks.items():
            registered.callback(register(_onlooker(hook)).remove)

    with contextlib.ExitStack() as stack:
        stack.callback(take_off)
        put_on()
        if compiler := sys.modules.get("torch._dynamo.callback"):
            handler = compiler.callback_handler
            stack.callback(_discard, lambda: handler.start_callbacks, handler.register_start_callback(take_off))
            stack.callback(_discard, lambda: handler.end_callbacks, handler.register_end_callback(put_on))
        stack.enter_context(surrounded(torch._guards.GuardsSet, "add", _add_guard))
        # Not `catch_warnings`, which would also undo the filters that the block sets.
        warnings.filterwarnings("ignore", _COMPILE_WARNING, UserWarning)
        stack.callback(_discard, lambda: warnings.filters, warnings.filters[0])
        yield


def _add_guard(add: Hook, guards: object, guard: Any, /, *args: Any, **kwargs: Any) -> None:
    """The compiler guards the global hooks only around a module that has a `forward` of its own, as under `fit`."""
    if "_dot_modules_dot_module']._global_forward_" not in guard.name:
        add(guards, guard, *args, **kwargs)


def _discard(items: Callable[[], Any], item: object) -> None:
    with contextlib.suppress(ValueError):
        items().remove(item)


def own_weights(module: Module) -> list[torch.Tensor | None]:
    """Its parameters and buffers, without those of its children."""
    return [*module._parameters.values(), *module._buffers.values()]


def children(module: Module) -> dict[str, Module]:
    """A copy, made in one step. Torch's own iterators raise if another thread adds a child meanwhile."""
    return {name: child for name, child in list(module._modules.items()) if child is not None}


def descendants(root: Module) -> Iterator[tuple[str, Module]]:
    """As `named_modules`, through `children`."""
    seen, unvisited = set(), [("", root)]
    while unvisited:
        path, module = unvisited.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            unvisited += [(f"{path}.{name}" if path else name, child) for name, child in children(module).items()][::-1]


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def sequence_number(node: Any) -> int:
    """Of an autograd node. One that its thread made later has a higher one."""
    return int(node._sequence_nr())


def kept_by(node: Any) -> Iterator[torch.Tensor]:
    """The tensors that an autograd node keeps alive. Unpacks nothing, and so runs no hook."""
    kind: type = type(node)
    for name in _saved_names(kind):
        with contextlib.suppress(RuntimeError):  # A backward pass has freed them.
            saved = getattr(node, name)
            for each in saved if isinstance(saved, tuple) else [saved]:
                if isinstance(data := getattr(each, "data", None), torch.Tensor):
                    yield data
    if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
        yield leaf


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def uncompiled(module: Module) -> Module:
    """The module inside what `torch.compile` returned, or else the module itself."""
    return children(module).get("_orig_mod", module)


def plain_path(path: str) -> str:
    """A submodule's name without the steps that `torch.compile` adds."""
    return ".".join(step for step in path.split(".") if step != "_orig_mod")
