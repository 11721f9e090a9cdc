"""What the work on the emulator would take on a named card. Every time from here is simulated.

`runtime/clock.cpp` has the rules of who waits for whom.
"""

import contextlib
import ctypes
import json
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from tests.cuda_emulator.controls import runtime

LANES = ("kernels", "uploads", "downloads", "disk", "host")


class Card(NamedTuple):
    """With its link and its disk. Rates are for one second, and costs are in seconds."""

    half_flops: float
    single_flops: float
    memory: float
    link: float
    disk_read: float
    disk_write: float
    launch: float
    wait: float

    def for_model_narrower_by(self, factor):
        """A model whose widths and tokens are divided by `factor` takes as long on this as the whole on the card."""
        flops, transfers = self[:2], self[2:6]
        return Card(*(rate / factor**3 for rate in flops), *(rate / factor**2 for rate in transfers), *self[6:])


# NVIDIA's Ada whitepaper gives the first three, with sums in float32. PCIe 4.0 x16 carries 31.5 GB/s, of which packets'
# headers leave about 25. The disk is a Samsung 980 PRO, by its data sheet. The two costs are assumed.
RTX_4090 = Card(165.2e12, 82.6e12, 1008e9, 25e9, 7e9, 5e9, launch=5e-6, wait=10e-6)

# These take no time, or read only as much as they write.
_ALLOCATING = {"empty_like", "new_empty", "new_empty_strided"}
_GATHERING = {"index_select", "gather", "index", "embedding", "nll_loss_forward"}

_card = None


class Span(NamedTuple):
    lane: str
    name: str
    begin: float
    end: float
    nbytes: int


class _Period(ctypes.Structure):
    _fields_ = (
        ("lane", ctypes.c_int),
        ("begin", ctypes.c_double),
        ("end", ctypes.c_double),
        ("nbytes", ctypes.c_int64),
        ("name", ctypes.c_char * 48),
    )


class Timeline:
    """It begins with an idle device, and ends with the last of its work. The host's spans are its waits."""

    seconds = 0.0
    spans = ()

    def busy(self, lane):
        return sum(span.end - span.begin for span in self.spans if span.lane == lane)

    def nbytes(self, lane):
        return sum(span.nbytes for span in self.spans if span.lane == lane)

    def host_waits(self, what):
        """For the "device" or for the "disk"."""
        return sum(span.lane == "host" and span.name == what for span in self.spans)

    def save(self, path):
        """In the Trace Event format, which Perfetto opens."""
        events = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "Simulated"}}]
        events += [
            {"ph": "M", "pid": 1, "tid": index, "name": "thread_name", "args": {"name": lane}}
            for index, lane in enumerate(LANES, 1)
        ]
        for span in self.spans:
            place = {"pid": 1, "tid": LANES.index(span.lane) + 1, "ts": 1e6 * span.begin}
            size = {"dur": 1e6 * (span.end - span.begin), "args": {"bytes": span.nbytes}}
            events.append({"ph": "X", "name": span.name, **place, **size})
        partial = Path(f"{path}.partial")
        partial.write_text(json.dumps({"traceEvents": events}))
        partial.replace(path)


@contextlib.contextmanager
def simulated(card):
    """Gives a timeline, which is filled in when the block ends."""
    global _card
    runtime.emulator_set_clock.restype = ctypes.c_double
    runtime.emulator_spans.restype = ctypes.POINTER(_Period)
    rates = (ctypes.c_double * 6)(card.link, card.memory, card.disk_read, card.disk_write, card.launch, card.wait)
    timeline, start, _card = Timeline(), runtime.emulator_set_clock(rates), card
    try:
        yield timeline
    finally:
        _card, count = None, ctypes.c_size_t()
        timeline.seconds = runtime.emulator_set_clock(None) - start
        spans = runtime.emulator_spans(ctypes.byref(count))[: count.value]
        timeline.spans = [Span(LANES[s.lane], s.name.decode(), s.begin - start, s.end - start, s.nbytes) for s in spans]


def time_kernel(op, stream, args, kwargs, results, reads, writes):
    """A kernel takes as long as its arithmetic or as its bytes, whichever is longer."""
    if _card is None or op._opname in _ALLOCATING:
        return
    nbytes = sum(map(_distinct_bytes, (*(writes if op._opname in _GATHERING else reads), *writes)))
    is_half = bool(reads) and reads[0].itemsize < 4
    seconds = _flops(op, args, kwargs, results) / (_card.half_flops if is_half else _card.single_flops)
    seconds = ctypes.c_double(max(seconds, nbytes / _card.memory))
    runtime.emulator_time_kernel(ctypes.c_void_p(stream.cuda_stream), op._opname.encode(), seconds)


def _distinct_bytes(tensor):
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return torch.Size(sizes).numel() * tensor.itemsize


def _flops(op, args, kwargs, results):
    """Torch's formulas for attention count masked blocks too, and some refuse grouped heads."""
    if op._opname.startswith("_scaled_dot_product_"):
        named = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
        products = 5 if op._opname.endswith("backward") else 2
        return 2 * products * named["query"].numel() * named["key"].shape[-2] / (2 if named.get("is_causal") else 1)
    formula = flop_registry.get(op.overloadpacket)
    return formula(*args, **kwargs, out_val=results) if formula else 0
