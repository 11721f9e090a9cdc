"""Running the command in a child process, so that a crash becomes an error that names the call.

Torch's private kernels trust their arguments. The known cases are checked, but no list of them can be complete.
"""

import mmap
import os
import signal
import threading
from collections.abc import Callable

# The id of the node that is running. Under `supervised` it lies in memory that the parent shares.
position = memoryview(bytearray(8)).cast("q")


def supervised(work: Callable[[], int]) -> int:
    """The exit status of `work`. Only for a process that has run no operator yet: a fork loses torch's threads."""
    global position
    position = memoryview(mmap.mmap(-1, 8)).cast("q")
    parent_gone, parent_alive = os.pipe()
    child = os.fork()
    if child == 0:
        os.close(parent_alive)
        threading.Thread(target=_exit_at_end_of, args=[parent_gone], daemon=True).start()
        return work()
    signal.signal(signal.SIGINT, lambda *_: os.kill(child, signal.SIGTERM))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status >= 0:
        return status
    if -status == signal.SIGTERM:
        return 128 + signal.SIGINT
    cause = "Memory probably ran out" if -status == signal.SIGKILL else "The trace may be damaged there"
    place = f"at node {position[0]}" if position[0] else "before its first call"
    raise RuntimeError(f"the replay died of {signal.Signals(-status).name} {place}. {cause}.")


def _exit_at_end_of(pipe: int) -> None:
    os.read(pipe, 1)
    os._exit(1)
