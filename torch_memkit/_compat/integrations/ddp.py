"""DDP makes its buckets from nothing, outside the model's call. Here they join the account of the model's weights.

The pool knows by itself when the collective on a bucket has finished.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from torch_memkit._compat.patches import surrounded
from torch_memkit._native import _C

_with_buckets_in_pool: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def has_buckets_outside_pool() -> bool:
    """From inside a forward pass."""
    wrapper = DistributedDataParallel._get_active_ddp_module()
    return wrapper is not None and wrapper not in _with_buckets_in_pool


@contextlib.contextmanager
def _patch(_: object) -> Iterator[None]:
    with (
        surrounded(DistributedDataParallel, "_ddp_init_helper", _make_buckets),
        surrounded(DistributedDataParallel, "_pre_forward", _before_forward),
    ):
        yield


def _make_buckets(original: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    weights = list(itertools.islice(filter(_C.is_offloaded, wrapper.module.parameters()), 1))
    if weights:
        _with_buckets_in_pool.add(wrapper)
    return _C.run_in_account_of(weights, functools.partial(original, wrapper, *args, **kwargs), with_factories=True)


def _before_forward(original: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """After the first step, it makes the buckets anew, in the order in which the gradients came."""
    if wrapper not in _with_buckets_in_pool or getattr(wrapper, "_has_rebuilt_buckets", False):
        return original(wrapper, *args, **kwargs)
    return _make_buckets(original, wrapper, *args, **kwargs)


PATCHES = {DistributedDataParallel.__module__: _patch}
