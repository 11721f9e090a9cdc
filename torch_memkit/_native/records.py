"""The data that crosses between Python and C++. Each side finds a field by its name, never by its place.

The C++ struct that a record describes, which its docstring names, says more about the fields.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch


class RecordedOp(NamedTuple):
    """`tape::Op`."""

    name: str
    reads: list[int]  # For each operand, the value in it.
    leaves: list[int]  # And the one left in its place, or -1.
    results: list[int]
    random: bool
    foreign_hooks: bool
    opaque: bool
    after_emptying: bool
    node: int
    structure: int
    shapes: int
    elements_read: int
    elements_made: int
    workspace: int
    state_bytes: int
    unexplained: int
    pieces_workspace: int
    pieces_held: int


class Peaks(NamedTuple):
    """`pool::Peaks`."""

    used: int
    exposed: int
    blocks: int


class Shortfall(NamedTuple):
    """`pool::Shortfall`."""

    need: int  # Zero if all work has fitted.
    operator: str


class Heads(NamedTuple):
    """`pieces::Heads`."""

    widths: Sequence[int] = ()
    budget: int = 0
    gradients: int = 0
    largest_gradient: int = 0
    largest_whole: int = 0
    folder: bytes = b""
    flops_for_a_byte: float = 0


class RecordedCall(NamedTuple):
    """An operator's positional arguments and its results, with meta tensors."""

    arguments: list[object]
    results: list[torch.Tensor]


class RecordedValue(NamedTuple):
    """`tape::Value`."""

    buffer: int
    producer: int
    source: bool
    used_in_forward: bool


class RecordedBuffer(NamedTuple):
    """`tape::Buffer`."""

    nbytes: int
    born: int
    released: int
    value: int
    emptied: bool
    differentiable: bool


class RecordedSlot(NamedTuple):
    """`tape::SavedSlot`."""

    buffer: int
    node: int
    alive: bool


class Reading(NamedTuple):
    """`tape::Reading`."""

    stop: int
    peak_before: int
    own_peak: int


class ForwardAction(enum.IntFlag):
    """`tape::ForwardPlan::Action`."""

    DROP = 0
    KEEP = 1
    OFFLOAD = 2


class Verb(enum.IntEnum):
    """`tape::Schedule::Verb`."""

    RUN = 0
    OFFLOAD = 1
    FETCH = 2


class Action(NamedTuple):
    """`tape::Schedule::Action`."""

    verb: Verb
    subject: int
    drops: Sequence[int]


class Stop(NamedTuple):
    """`tape::Schedule::Stop`."""

    actions: Sequence[Action]
    slots: Sequence[int]
    drops: Sequence[int]


class ChainForward(NamedTuple):
    """`chain::Forward`."""

    cost: float
    first_need: int
    later_need: int


class ChainWay(NamedTuple):
    """`chain::Way`."""

    forward: ChainForward
    saved: int
    backward_cost: float
    backward_need: int
    needs_forward: bool


class ChainStage(NamedTuple):
    """`chain::Stage`."""

    forward: ChainForward
    output: int
    gradients: int
    ways: Sequence[ChainWay]


class ChainAction(NamedTuple):
    """`chain::Action`."""

    act: int
    stage: int
    way: int


class Segment(NamedTuple):
    """`streams::Segment`."""

    address: int
    size: int
    stream: torch.Stream


class LedgerSample(NamedTuple):
    """`meter::Sample`."""

    seconds: float
    level: int
    owner: int
    phase: int
    by_kind: Sequence[int]


class Site(NamedTuple):
    """`meter::Site`."""

    file: bytes
    line: int
    op: str


class Origin(NamedTuple):
    """`meter::Origin`."""

    owner: int
    site: int


class Moment(NamedTuple):
    """`meter::Moment`."""

    sample: LedgerSample
    site: int
    born: Mapping[Origin, Sequence[int]]


class Refusal(NamedTuple):
    """`meter::Refusal`, and what was live then."""

    requested: int
    allocated: int
    reserved: int
    free: int
    moment: Moment


class Statement(NamedTuple):
    """`meter::Statement`."""

    peak: Moment
    older: Mapping[int, Sequence[int]]
    refusal: Refusal | None
    lazy_bytes: int
    older_checks: int
    samples: Sequence[LedgerSample]


class Pile(NamedTuple):
    """`meter::Pile`."""

    step: int
    bytes: int
    seconds: float


class Suspect(NamedTuple):
    """`meter::Suspect`."""

    device: torch.device
    origin: Origin
    clock: int
    start: Pile
    end: Pile


class CardUsage(NamedTuple):
    """`dry_run::Card`."""

    allocated: int
    reserved: int
    most_allocated: int
    most_reserved: int
