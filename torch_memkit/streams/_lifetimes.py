"""Memory that outlives its tensor until every stream is done with it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from torch_memkit import _nested, _supported
from torch_memkit._device import accelerator
from torch_memkit._native import _C
from torch_memkit._native.records import Segment
from torch_memkit._sizes import Size, parse_size
from torch_memkit.pinned import _role


def record_stream(obj: Any, stream: torch.Stream | None = None) -> None:
    """Keep the memory of the device and pinned tensors in `obj` from reuse until `stream` is done with it.

    The default is the current stream. What counts is the work queued there by the time the tensor is dropped.
    """
    if stream is not None and not isinstance(stream, torch.Stream):
        raise TypeError(f"stream must be a torch.Stream, not {stream!r}.")
    if accelerator() is None:
        return
    record = _C.record_stream
    if type(obj) is torch.Tensor and obj.layout is torch.strided:
        record(obj, stream)
        return
    for tensor in _nested.dense_tensors(obj):
        record(tensor, stream)


def allocation_stream(t: torch.Tensor) -> torch.Stream | None:
    """The stream that the memory of `t` belongs to, or None if it is not from the device's caching allocator."""
    if not isinstance(t, torch.Tensor):
        raise TypeError(f"allocation_stream takes a tensor, not {type(t).__name__}.")
    dense = next(_nested.dense_tensors(t), None)
    if dense is None or not dense.is_cuda:
        return None
    _prepare()
    stream = _C.allocation_stream(dense)
    if stream is None:
        return None
    return torch.cuda.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


@contextlib.contextmanager
def stream_safe(max_pending: Size | None = None) -> Iterator[None]:
    """Do `record_stream` for every operator inside, backward included. Ordering stays the caller's job.

    With `max_pending`, at most that much dropped memory waits for other streams. Beyond it, the stream that owns the
    memory waits for them and reuses it; the host never waits.
    """
    bound = None if max_pending is None else parse_size(max_pending)
    if accelerator() is None:
        yield
        return
    _prepare()
    with contextlib.closing(_C.StreamSafe(bound)):
        yield


def free(obj: Any) -> None:
    """Give back the storage of the tensors in `obj` now, with no host sync. Reading them or their views then raises."""
    tensors = [tensor for tensor in _nested.dense_tensors(obj) if not tensor.is_meta]
    for tensor in tensors:
        if _C.is_state(tensor):
            raise RuntimeError("cannot free an offloaded weight. Call remove() on its handle first. Nothing was freed.")
        if _C.is_offloaded(tensor):
            _C.materialize(tensor)  # This takes it out of its budget.
        if _C.is_lazy(tensor):
            continue
        storage = tensor.untyped_storage()
        # Torch marks a storage like this when something that it cannot reach has the address.
        if storage.nbytes() > 0 and (not storage.resizable() or (storage.device.type == "cpu" and storage.is_shared())):
            raise RuntimeError(
                f"cannot free a tensor of shape {tuple(tensor.shape)}: torch does not own its memory alone. It is "
                "shared with NumPy, a file or another process. Nothing was freed."
            )
    for tensor in tensors:
        _C.free_storage(tensor)


@functools.cache
def _prepare() -> None:
    _supported.require("streams")
    # Only torch's own caching allocator has segments. With another, `record_stream` does all the work.
    if _role.has_pool() and torch.cuda.get_allocator_backend() == "native":
        _C.set_segment_lister(_list_segments)


def _list_segments() -> list[Segment]:
    return [
        Segment(segment["address"], segment["total_size"], _stream_of(segment["device"], segment["stream"]))
        for segment in torch.cuda.memory_snapshot(include_traces=False)
    ]


@functools.cache
def _stream_of(device: int, handle: int) -> torch.Stream:
    """Torch compares streams by its own ids, so a raw handle has to be traced back to the stream in torch's pools."""
    if handle == 0:
        return torch.cuda.default_stream(device)
    return _pooled_streams(device).get(handle) or torch.cuda.ExternalStream(handle, device)


@functools.cache
def _pooled_streams(device: int) -> dict[int, torch.Stream]:
    streams: dict[int, torch.Stream] = {}
    lowest, highest = torch.cuda.default_stream(device).priority_range()
    for priority in range(highest, lowest + 1):
        while (stream := torch.cuda.Stream(device, priority)).cuda_stream not in streams:
            streams[stream.cuda_stream] = stream
    return streams
