"""The pool of page-locked memory."""

from torch_memkit.pinned._pool import empty_cache, install, reserve, set_limit, stats, uninstall

__all__ = ["empty_cache", "install", "reserve", "set_limit", "stats", "uninstall"]
