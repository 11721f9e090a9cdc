"""What only Python's private names tell about its threads."""

import concurrent.futures.thread
import sys
import threading


def others_at_work() -> list[int]:
    """The system's ids of Python's other threads, without the idle workers of pools, which have no job of their own."""
    frames, idle = sys._current_frames(), concurrent.futures.thread._worker.__code__
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    return [
        thread.native_id
        for thread in others
        if thread.native_id and thread.ident in frames and frames[thread.ident].f_code is not idle
    ]
