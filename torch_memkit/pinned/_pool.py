"""Managing the pool."""

import torch

from torch_memkit import _host, _native
from torch_memkit._device import accelerator, free_bytes, per_process
from torch_memkit._native import _C
from torch_memkit._sizes import Size, format_size, parse_size
from torch_memkit._warn import warn
from torch_memkit.pinned import _role

_limit: int | None = None


def install() -> None:
    """Serve torch's own pinned allocations from the pool: `pin_memory()`, `pin_memory=True`, non-blocking downloads."""
    if _role.has_pool():
        _C.serve_torch(True)


def uninstall() -> None:
    """Undo `install`. Tensors that came from the pool stay valid."""
    if _native.is_loaded():
        _C.serve_torch(False)


def stats() -> dict[str, int]:
    """The pool's counters, with the keys of `torch.cuda.host_memory_stats`.

    `allocations` and `allocated_bytes` count what is locked; `active_requests` and `active_bytes` count what is
    handed out or still being copied.
    """
    return dict(sorted(_C.pool_stats().items()))


def empty_cache() -> None:
    """Unlock and give back the memory that no tensor or unfinished copy uses. This may wait for the device."""
    if accelerator() is not None and _native.is_loaded():
        _C.empty_pool_cache()
        _C.unlock_dropped()


def set_limit(size: Size | None) -> None:
    """Lock at most `size` for the pool, or any amount with None. Past it, pinning raises `torch.OutOfMemoryError`."""
    global _limit
    _limit = None if size is None else parse_size(size)
    if _role.has_pool():
        _C.set_pool_limit(_limit)


def share_for_offloading() -> int:
    """What has left an accelerator waits in pinned memory while the pool is below this, and otherwise in files."""
    own = own_free_bytes()
    return (own if _limit is None else min(own, _limit)) // 2


def own_free_bytes() -> int:
    """This rank's part of what the host had free at first."""
    return _free_at_first() // _host.local_ranks()


@per_process
def _free_at_first() -> int:
    return free_bytes(torch.device("cpu"))


def reserve(size: Size) -> None:
    """Lock `size` of free memory now, in one piece, so that later allocations need not call the driver."""
    count = parse_size(size)
    if _role.has_pool() and not _C.reserve_in_pool(count):
        warn(f"the driver refused to lock {format_size(count)}, so nothing was reserved.")
