"""The private torch APIs that the scheduler uses: fake tensors, operator schemas and the insides of fx modules."""

import copy
import functools
import re
from collections.abc import Callable, Set
from typing import Any, TypeVar

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule
from torch.fx.graph import CodeGen, _BoxedCodeGen, _PyTreeCodeGen
from torch.nn.modules import module as module_globals
from torch.utils._python_dispatch import TorchDispatchMode

from torch_memkit._compat.hooks import has_active_hooks

__all__ = ["FakeTensor", "HigherOrderOperator", "OpOverload", "OpOverloadPacket"]

_Module = TypeVar("_Module", bound=GraphModule)
_FAKE_LIMITS = re.compile(r"fake|\bmeta\b|symbolic|Sym(Int|Float|Bool)|subclass|data pointer|not allocated", re.I)


def _those_of(owner: object, *names: str) -> set[Any]:
    """One that a version of torch lacks is in no graph, and must not stop the import."""
    return {getattr(owner, name) for name in names if hasattr(owner, name)}


set_grad_enabled = torch._C._set_grad_enabled
enter_autocast = torch.amp._enter_autocast  # type: ignore[attr-defined]
exit_autocast = torch.amp._exit_autocast  # type: ignore[attr-defined]
assertions = _those_of(torch, "_assert", "_check", "_check_index", "_check_is_size", "_check_value")
# Where the public functions over tensors are defined, in C++ and in Python.
builtin_homes = {"torch", "torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special"}
python_homes = {"torch.functional", "torch.nn.functional", "torch._tensor", "torch._jit_internal"}
# What Dynamo writes for `tensor.data`, for `math.sqrt`, and for the line that many torch functions begin with.
harmless_functions = _those_of(torch._C._autograd, "_get_data_attr") | _those_of(torch, "_sym_sqrt")
harmless_functions |= _those_of(torch._C, "_log_api_usage_once")


class OperatorWatcher(TorchDispatchMode):
    """Hands each operator that runs inside it to `watch`, which returns its result."""

    def __init__(self, watch: Callable[[OpOverload, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()
        self.watch = watch

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.watch(func, args, kwargs or {})


def new_fake_mode() -> Any:
    """Shapes that depend on data become symbols in it. It never falls back on a real kernel."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return fake_tensor.FakeTensorMode(shape_env=ShapeEnv(), allow_fallback_kernels=False)


def fake_mode_log() -> Any:
    return fake_tensor.log


def is_limit_of_fakes(error: Exception) -> bool:
    """Whether `error` says only that fake tensors cannot do something."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    message = str(error)
    if "two different devices" in message or "same device" in message:
        return False
    if isinstance(error, TypeError | AttributeError):  # These name the type of every argument, FakeTensor included.
        return re.search("Sym(Int|Float|Bool)", message) is not None
    is_theirs = type(error).__module__ == fake_tensor.__name__
    is_known = isinstance(error, GuardOnDataDependentSymNode | NotImplementedError)
    return is_theirs or is_known or _FAKE_LIMITS.search(message) is not None


def hint(number: Any) -> Any:
    """The value that a symbolic number had while tracing, or None. Unlike `int()`, it adds no guard."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number


def upper_bound(size: Any) -> int | None:
    if isinstance(size, int):
        return size
    bound = size.node.shape_env.bound_sympy(size.node.expr).upper
    # A symbol that nothing limits may still be bounded by the range of int64.
    return int(bound) if bound.is_Integer and bound < 2**56 else None


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it is a wrapper of `torch.func` or of functionalization, which has no memory of its own."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor))


def schema(operator: OpOverload) -> Any:
    return operator._schema


def has_only_a_fake_kernel_to_run(operator: OpOverload) -> bool:
    """Whether fake tensors reach a kernel written for them, and not the operator's real implementation."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return torch._C._dispatch_has_kernel(operator.name()) and has("Meta") and not has("CompositeImplicitAutograd")


def is_export_guard(module: object) -> bool:
    """Whether it is the check of input shapes that `ExportedProgram.module()` adds."""
    return (type(module).__module__, type(module).__name__) == ("torch.export._unlift", "GuardsFn")


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or has_active_hooks(module_globals._global_forward_hooks)
        or has_active_hooks(module_globals._global_forward_pre_hooks)
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    )


_BOOKKEEPING = vars(torch.nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules"}


def module_state(module: torch.nn.Module) -> dict[str, Any]:
    """Its settings, tensors and children, by the names that they have in `vars(module)`."""
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def empty_graph_like(graph: Graph) -> Graph:
    """A graph with no nodes, which takes its inputs and returns its outputs as `graph` does."""
    empty = Graph(tracer_cls=graph._tracer_cls, tracer_extras=graph._tracer_extras)
    empty._codegen = copy.copy(graph._codegen)
    return empty


def module_with_graph(source: GraphModule, graph: Graph, kind: type[_Module], *, without: Set[str]) -> _Module:
    """`source` with another graph. GraphModule's constructor would drop hooks and whatever the graph does not name."""
    module = kind.__new__(kind)
    type(module).__name__ = type(source).__name__
    for name, value in vars(source).items():
        if name not in without:
            vars(module)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    module.graph = graph
    return module


def input_binder(graph: Graph) -> Callable[..., tuple[Any, ...]] | None:
    """A function from a call's arguments to the values of the placeholders. None for a convention not known here."""
    kind = type(graph._codegen)
    if kind not in (CodeGen, _PyTreeCodeGen, _BoxedCodeGen):
        return None
    inputs = Graph()
    if isinstance(graph._codegen, _PyTreeCodeGen):
        inputs._codegen = _PyTreeCodeGen(graph._codegen.pytree_info._replace(out_spec=None))
    inputs.output(tuple(inputs.node_copy(node) for node in graph.find_nodes(op="placeholder")))
    bind: Callable[..., tuple[Any, ...]] = GraphModule({}, inputs).forward
    return (lambda args_list: bind(*args_list)) if kind is _BoxedCodeGen else bind
