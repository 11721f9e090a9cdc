"""Helpers that several test folders share."""

import inspect
import itertools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

import torch_memkit as memkit

ROOT = Path(__file__).parent.parent
MiB = 1 << 20
# Whether torch reports a write before it happens. See csrc/torch/writes/watch.h.
HAS_WRITE_HOOK = "set_materializer" in (Path(torch.__file__).parent / "include/c10/core/StorageImpl.h").read_text()


def bits(tensor):
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    return dense.reshape(-1).view(torch.uint8)


def assert_same(actual, expected):
    """Equal metadata and equal bits, so that NaNs and the sign of zero count."""
    for name in ("shape", "dtype", "device", "requires_grad"):
        assert getattr(actual, name) == getattr(expected, name), name
    assert actual.stride() == expected.stride()
    assert torch.equal(bits(actual), bits(expected))


def both_ways(make, seed=0):
    """What `make` returns lazily and eagerly. Checks that the generator ends up the same."""
    torch.manual_seed(seed)
    eager = make()
    state = torch.get_rng_state()
    torch.manual_seed(seed)
    with memkit.lazy_alloc():
        lazy = make()
    assert torch.equal(torch.get_rng_state(), state)
    return lazy, eager


def state_of(module):
    return dict([*module.named_parameters(), *module.named_buffers()])


def assert_same_module(actual, expected):
    ours, theirs = state_of(actual), state_of(expected)
    assert list(ours) == list(theirs)
    for name in reversed(ours):
        assert_same(ours[name], theirs[name])


# Torch hands Python's context to the thread that runs a GPU's backward pass. If a script ends right after that pass,
# the thread drops the context while Python shuts down, and the process aborts, with or without this package.
_PRELUDE = (
    "import torch, torch_memkit as memkit; "
    "torch._C._stash_obj_in_tls = torch._C._remove_obj_from_tls = lambda *_: None\n"
)


def run_python(code, **environment):
    """Run `code` in a fresh interpreter, which must succeed."""
    result = subprocess.run(
        [sys.executable, "-c", _PRELUDE + textwrap.dedent(code)],
        env={**os.environ, **environment},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def interruptions(make, job):
    """Calls `job(make())` with Ctrl-C at the first Python call inside the product, then the second, and so on."""
    for place in itertools.count(1):
        subject, calls = make(), itertools.count(1)

        def trace(frame, *_, place=place, calls=calls):
            is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
            if "torch_memkit" in frame.f_code.co_filename and not is_generator and next(calls) == place:
                raise KeyboardInterrupt

        outer = sys.gettrace()
        sys.settrace(trace)
        try:
            job(subject)
        except KeyboardInterrupt:
            sys.settrace(outer)
            yield subject
        else:
            sys.settrace(outer)
            assert place > 3
            return
