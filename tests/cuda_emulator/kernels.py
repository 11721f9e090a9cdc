"""Stand-ins for CUDA kernels. Each waits for its stream, then runs on the CPU, on the device's own bytes.

Only the waiting is unlike a GPU's. For the race check a kernel is one more step of its stream, and the host learns
nothing from it.
"""

import contextlib
import ctypes
import functools
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense

from tests.cuda_emulator import clock, controls
from tests.cuda_emulator.controls import readable, runtime
from torch_memkit._compat import cublas

aten = torch.ops.aten
CPU = torch.device("cpu")
WORKSPACE_BYTES = cublas.workspace_bytes((9, 0))  # cuBLAS's on an H100.

_MULTIPLY = {"mm", "addmm", "addmm_", "_addmm_activation", "bmm", "baddbmm", "addbmm", "addmv", "addmv_", "dot", "vdot"}
# The arguments that a real kernel also takes from the CPU, beside tensors of one number.
_FROM_HOST = {"indices", "input_lengths", "target_lengths", "scalars"}
_INDEXING = {"index", "_index_put_impl_", "_unsafe_index"}
_HALVES = torch.bfloat16, torch.float16
_HIDDEN_WRITES = {"running_mean", "running_var", "dropout_state"}

_this_thread = threading.local()
_idle_workspaces = []
_default_generator = threading.RLock()
_tie_breaks = itertools.count()


class OnHost(NamedTuple):
    """A result that the real kernel leaves on the CPU."""

    tensor: torch.Tensor


class Kernel:
    def __init__(self, op, compute):
        self.op, self.compute, self.name = op, compute, op._opname

    @functools.cached_property
    def _written(self):
        return {a.name: a.is_write for a in self.op._schema.arguments}

    def __call__(self, *args, **kwargs):
        named = dict(zip(self._written, args, strict=False)) | kwargs
        tensors = [(name, tensor) for name, value in named.items() for tensor in _tensors_in(value)]
        device = self._device(named, tensors)
        stream = torch.cuda.current_stream(device)
        training = named.get("training", named.get("train", True)) and "backward" not in self.name
        writes = {name for name in named if self._written[name] or (training and name in _HIDDEN_WRITES)}
        self._step(stream, [(tensor, name in writes) for name, tensor in tensors if tensor.is_cuda])

        originals, made = {}, []

        def to_host(value):
            if isinstance(value, torch.Tensor) and value.is_cuda:
                view = host_view(value)
                originals[id(view)] = value, view
                return view
            return CPU if isinstance(value, torch.device) else None if isinstance(value, torch.Generator) else value

        def to_device(result):
            if not isinstance(result, torch.Tensor):
                return result.tensor if isinstance(result, OnHost) else result
            tensor = originals.get(id(result), [None])[0]
            if tensor is None:
                tensor = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=device)
            elif tensor.shape == result.shape:
                return tensor
            else:
                tensor.resize_(result.shape)
            made.append((tensor, result))
            return tensor

        random = torch.Tag.nondeterministic_seeded in self.op.tags and self.compute is self.op
        with seeded(draw_seed(named.get("generator"), device)) if random else contextlib.nullcontext():
            results = self.compute(*_map(to_host, args), **{k: _map(to_host, v) for k, v in kwargs.items()})
        results = _map(to_device, results)
        if self.name in _MULTIPLY:
            _take_workspace(device, stream)
        if self.name.startswith("_foreach_"):  # A GPU's kernel counts its writes by itself.
            torch.autograd.graph.increment_version([tensor for name, tensor in tensors if name in writes])
        self._step(stream, [(tensor, True) for tensor, _ in made])
        for tensor, result in made:
            host_view(tensor).copy_(result)
        read = [tensor for name, tensor in tensors if tensor.is_cuda and not self._only_writes(name)]
        written = [tensor for name, tensor in tensors if self._really_writes(name, named)] + [t for t, _ in made]
        clock.time_kernel(self.op, stream, args, kwargs, results, read, written)
        if self._makes_the_host_wait(named):
            stream.synchronize()
        return results

    def _device(self, named, tensors):
        devices = {
            tensor.device
            for name, tensor in tensors
            if tensor.is_cuda or self._written[name] or not (tensor.dim() == 0 or self._takes_from_host(name))
        }
        if len(devices) > 1:
            found = " and ".join(sorted(map(str, devices)))
            raise RuntimeError(f"Expected all tensors to be on the same device, but {self.op} found {found}")
        return devices.pop() if devices else named.get("device") or torch.device("cuda")

    def _only_writes(self, argument):
        return argument == "out" or (argument == "self" and self.name in ("copy_", "fill_", "zero_"))

    def _really_writes(self, argument, named):
        """A fused optimizer writes its gradients only to unscale them."""
        return self._written[argument] and (argument != "grads" or named.get("grad_scale") is not None)

    def _takes_from_host(self, argument):
        return argument in _FROM_HOST and (argument != "indices" or self.name in _INDEXING)

    def _makes_the_host_wait(self, named):
        """For the size of its result, or for a value."""
        if self.name in _INDEXING:
            return any(index.dtype == torch.bool and index.is_cuda for index in _tensors_in(named["indices"]))
        return torch.Tag.dynamic_output_shape in self.op.tags or torch.Tag.data_dependent_output in self.op.tags

    def _step(self, stream, accesses):
        numbers = [n for tensor, written in accesses if tensor.numel() for n in (*_extent(tensor), written)]
        handle, ranges = ctypes.c_void_p(stream.cuda_stream), (ctypes.c_uint64 * len(numbers))(*numbers)
        runtime.emulator_kernel(handle, stream.device_index, self.name.encode(), ranges, len(numbers) // 3)


class _Handle:
    """Of cuBLAS. A thread that ends leaves its handle, with a workspace for each stream, to the next that needs one."""

    def __init__(self):
        self.workspaces = _idle_workspaces.pop() if _idle_workspaces else {}
        weakref.finalize(self, _idle_workspaces.append, self.workspaces)


def _take_workspace(device, stream):
    """Beside the result, for one product or for good, as the installed torch does."""
    if not hasattr(_this_thread, "handle"):
        _this_thread.handle = _Handle()
    if stream not in _this_thread.handle.workspaces:
        workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        if cublas.is_workspace_kept():
            _this_thread.handle.workspaces[stream] = workspace


def copy_kernel():
    """Torch's own serves whatever needs no kernel. Between host and device, it comes back here for its temporaries."""
    torchs, on_device = torch.library.get_kernel("aten::copy_", "CUDA"), Kernel(aten.copy_.default, aten.copy_.default)

    def copy(keys, target, source, non_blocking=False):
        def form(tensor):
            return tensor.dtype, tensor.shape, tensor.is_conj(), tensor.is_neg()

        both_contiguous = target.is_contiguous() and source.is_contiguous()
        same_layout = both_contiguous or (target.stride() == source.stride() and is_dense(target))
        if not (target.is_cuda and source.is_cuda) or (same_layout and form(target) == form(source)):
            return torchs.call_boxed(keys, target, source, non_blocking)
        return on_device(target, source)

    return copy


def host_view(tensor):
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    if tensor.numel() == 0:
        return view.resize_(tensor.shape)
    storage = tensor.untyped_storage()
    address = readable(storage.data_ptr())
    alias = torch._C._construct_storage_from_data_pointer(address, CPU, storage.nbytes())
    view.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


def draw_seed(generator=None, device=None):
    """A random kernel takes its CUDA generator's seed and offset, and leaves the CPU's generator alone."""
    if generator is None:
        generator = torch.cuda.default_generators[torch.cuda.current_stream(device).device_index]
    elif generator.device.type != "cuda":
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{generator.device.type}'")
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return hash((generator.initial_seed(), offset)) % 2**62


@contextlib.contextmanager
def seeded(seed):
    with _default_generator, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def gradients(function, inputs, output_gradients):
    """For a backward kernel. Autograd is off inside a kernel, and on in a new thread."""

    def differentiate():
        leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
        pairs = [pair for pair in zip(function(*leaves), output_gradients, strict=False) if pair[1] is not None]
        outputs, given = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, leaves, given, materialize_grads=True)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(differentiate).result()


def _extent(tensor):
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), span * tensor.element_size()


def _tensors_in(value):
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, torch.Tensor)]


def _map(function, value):
    if isinstance(value, list | tuple) and not isinstance(value, OnHost):
        return (list if isinstance(value, list) else tuple)(_map(function, item) for item in value)
    return function(value)


def _by_row_address(compute, *operands, dim):
    """A GPU sums a long row in an order that the first operand's address modulo 16 decides. Here the row is turned."""
    first = operands[0].contiguous()
    if first.dim() == 0 or dim % first.dim() != first.dim() - 1 or first.shape[-1] <= 2048 or not first.numel():
        return compute(*operands, dim)
    rows = [operand.reshape(-1, first.shape[-1]) for operand in operands]
    turns = (first.data_ptr() + torch.arange(len(rows[0])) * first.shape[-1] * first.itemsize) % 16 // first.itemsize
    result = compute(*rows, 1)
    for turn in set(turns.tolist()) - {0}:
        result[turns == turn] = compute(*(each[turns == turn].roll(turn, 1) for each in rows), 1).roll(-turn, 1)
    return result.view(first.shape)


def _softmax(op):
    """CUDA's softmax can read half precision and write single, and the CPU's cannot."""

    def forward(tensor, dim, half_to_float):
        return _by_row_address(
            lambda rows, dim: op(rows.float() if half_to_float else rows, dim, False), tensor, dim=dim
        )

    return forward


def _softmax_backward(op):
    def backward(gradient, output, dim, dtype):
        return _by_row_address(lambda *given: op(*given, output.dtype).to(dtype), gradient, output, dim=dim)

    return backward


def _product(a, b):
    """cuBLAS chooses how to cut a long sum by the shape. Here a test says below how many rows it is cut."""
    if a.dtype == b.dtype and a.dtype in _HALVES:  # It sums in single precision, and many CPUs are slow at half.
        return _product(a.float(), b.float()).to(a.dtype)
    if len(a) >= controls.fewest_rows_of_an_uncut_sum:
        return aten.mm.default(a, b)
    cut = len(b) // 3
    return aten.mm.default(a[:, :cut], b[:cut]).add_(aten.mm.default(a[:, cut:], b[cut:]))


def _sigmoid(tensor):
    """A GPU computes all elements alike. A CPU ends its loops with scalar code, whose last bit may differ."""
    return tensor.double().sigmoid().to(tensor.dtype) if tensor.is_floating_point() else tensor.sigmoid()


def _add(a, b, alpha=1):
    """In half precision, a CPU's scalar code rounds the product with `alpha` too, and its vector code does not."""
    if alpha == 1 or (dtype := torch.result_type(a, b)) not in _HALVES or not isinstance(b, torch.Tensor):
        return aten.add.Tensor(a, b, alpha=alpha)
    return aten.add.Tensor(a.float(), b.float(), alpha=alpha).to(dtype)


def _topk(tensor, k, dim=-1, largest=True, sorted=True):
    """On an H100, torch 2.16 settles ties by atomics for these sizes, so no two calls need agree."""
    if torch.are_deterministic_algorithms_enabled() or not 64 <= k <= 1024 or tensor.shape[dim] < 2048:
        return aten.topk.default(tensor, k, dim, largest, sorted)
    order = torch.randperm(tensor.shape[dim], generator=torch.Generator().manual_seed(next(_tie_breaks)))
    values, places = tensor.index_select(dim, order).sort(dim=dim, descending=largest, stable=True)
    return values.narrow(dim, 0, k).contiguous(), order[places.narrow(dim, 0, k)]


def _histc(tensor, bins=100, min=0, max=0):
    """CUDA counts integers too."""
    return aten.histc.default(tensor.double(), bins, min, max).to(tensor.dtype)


def _rms_norm(tensor, shape, weight, eps):
    dims = tuple(range(-len(shape), 0))
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    scale = (wide.square().mean(dims, keepdim=True) + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * scale * (1 if weight is None else weight)).to(tensor.dtype), scale


def _rms_norm_backward(gradient, tensor, shape, scale, weight, wanted):
    dims, normal = tuple(range(-len(shape), 0)), tensor * scale
    scaled = gradient * (1 if weight is None else weight)
    of_input = (scaled - normal * (scaled * normal).mean(dims, keepdim=True)) * scale
    return of_input.to(tensor.dtype), (gradient * normal).sum_to_size(shape).to(tensor.dtype) if wanted[1] else None


STAND_INS = {
    aten.mm.default: _product,
    aten.sigmoid.default: _sigmoid,
    aten.add.Tensor: _add,
    aten.topk.default: _topk,
    aten.histc.default: _histc,
    aten._softmax.default: _softmax(aten._softmax),
    aten._log_softmax.default: _softmax(aten._log_softmax),
    aten._softmax_backward_data.default: _softmax_backward(aten._softmax_backward_data),
    aten._log_softmax_backward_data.default: _softmax_backward(aten._log_softmax_backward_data),
    aten._fused_rms_norm.default: _rms_norm,
    aten._fused_rms_norm_backward.default: _rms_norm_backward,
}
