"""A node's recorded arguments and results, checked. Nothing later looks at the raw JSON."""

import math
import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

LONGEST_LIST = 4096  # The observer writes one item more, and then stops.
MOST_DIMENSIONS = 64
MOST_ELEMENTS = 2**40

_DTYPES = {
    "float": torch.float32,
    "double": torch.float64,
    "c10::Half": torch.float16,
    "c10::BFloat16": torch.bfloat16,
    "bool": torch.bool,
    "signed char": torch.int8,
    "unsigned char": torch.uint8,
    "c10::complex<c10::Half>": torch.complex32,
    "c10::complex<float>": torch.complex64,
    "c10::complex<double>": torch.complex128,
    # GCC and Clang spell the integers differently.
    **dict.fromkeys(("short int", "short"), torch.int16),
    **dict.fromkeys(("int",), torch.int32),
    **dict.fromkeys(("long int", "long", "long long", "long long int", "__int64"), torch.int64),
    **dict.fromkeys(("short unsigned int", "unsigned short"), torch.uint16),
    **dict.fromkeys(("unsigned int",), torch.uint32),
    **dict.fromkeys(("long unsigned int", "unsigned long", "unsigned long long"), torch.uint64),
    **{f"c10::Float8_{kind}": getattr(torch, f"float8_{kind}") for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")},
}
_DEVICE = re.compile(r"([a-z_]{1,20}(:[0-9]{1,3})?)?")


@dataclass(eq=False, slots=True)
class Storage:
    """One allocation. A storage id is only an address, so it stands for many of these in turn."""

    index: int
    device: str
    dtypes: list[torch.dtype]
    # An input is made by no replayed call. A saved one is made inside a call, which does not return it.
    origin: Literal["input", "result", "saved"]
    maker: int = -1  # The id of the node that made it,
    call: int = -1  # and of the outermost call around that node.
    replaced_in: int | None = None  # The call in which another storage took its address.
    size: int = 0


@dataclass(eq=False, slots=True)
class View:
    tensor_id: int
    address: tuple[int, str]  # The storage id and the device. A tensor with no storage has minus its own id.
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    strides_known: bool
    storage: Storage | None = None  # Stays None if it has no elements.

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_sparse(self) -> bool:
        return self.address[0] < 0

    @property
    def end(self) -> int:
        """The bytes that its storage must have."""
        if self.is_sparse or 0 in self.shape:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (self.offset + last + 1) * self.dtype.itemsize


@dataclass(frozen=True)
class Unrecorded:
    """A value that the file names but does not hold."""

    what: str


def views_in(value: Any) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from views_in(item)


def decode_all(values: Any, types: Any, shapes: Any, strides: Any, depth: int = 0) -> list[Any]:
    if strides is None and isinstance(values, list):
        strides = [None] * len(values)
    columns = (values, types, shapes, strides)
    # After a Triton kernel's arguments comes its stream, with no strides.
    if (
        not all(isinstance(c, list) for c in columns)
        or not len(values) == len(types) == len(shapes) <= len(strides) + 1
    ):
        raise ValueError("its values, types, shapes and strides are not lists of one length")
    return [_decode(*row, depth) for row in zip(values, types, shapes, [*strides, None], strict=False)]


def _decode(value: Any, kind: Any, shape: Any, strides: Any, depth: int) -> Any:
    if not isinstance(kind, str):
        raise ValueError(f"{reprlib.repr(kind)} is not a type")
    if kind.startswith("Tensor("):
        return _tensor(value, kind[7:-1], shape, strides)
    if isinstance(value, list):
        if len(value) > LONGEST_LIST:
            return Unrecorded(f"a list that was cut after {LONGEST_LIST} items")
        if depth == 2:
            return Unrecorded("deeply nested lists")
        kinds = _item_types(kind)
        kinds *= len(value) if len(kinds) == 1 else 1
        if "Tensor(" not in kind:
            shape, strides = value, None
        return decode_all(value, kinds, shape, strides or None, depth + 1)
    match kind, value:
        case "None" | "Generator", _:
            return None
        case "Double", "inf" | "-inf" | "nan" | "-nan" | float():
            return float(value)
        case "ComplexDouble", _:
            return 1j
        case "String" | "Device", str():
            return value
        case _, int() if -(2**63) <= value < 2**63:
            return float(value) if kind == "Double" else value
        case _, str() if value.startswith("<"):
            return Unrecorded(f"a {kind[:40]}")
    raise ValueError(f"{reprlib.repr(value)} is not a value of type {reprlib.repr(kind)}")


def _item_types(kind: str) -> list[str]:
    inside = kind.partition("[")[2][:-1]
    kinds, depth, start = [], 0, 0
    for mark in re.finditer(r"[][,]", inside + ","):
        depth += {"[": 1, "]": -1, ",": 0}[mark[0]]
        if depth == 0 and mark[0] == ",":
            kinds.append(inside[start : mark.start()])
            start = mark.end()
    return kinds


def _tensor(value: Any, element: str, shape: Any, strides: Any) -> View | Unrecorded | None:
    if element.startswith("nullptr"):
        return None
    if not (isinstance(value, list) and len(value) in (5, 6) and _are_sizes(value[:5])):
        raise ValueError(f"the tensor {reprlib.repr(value)} does not start with five whole numbers from 0 up")
    tensor_id, storage_id, offset, numel, itemsize = value[:5]
    device = value[5] if len(value) == 6 else ""
    if not (isinstance(device, str) and _DEVICE.fullmatch(device)):
        raise ValueError(f"{reprlib.repr(device)} is not a device")
    if not _are_sizes(shape):
        raise ValueError(f"{reprlib.repr(shape)} is not a shape of at most {MOST_DIMENSIONS} dimensions")
    if element not in _DTYPES:
        return Unrecorded(f"a tensor of {element[:40]}")
    dtype, known = _DTYPES[element], strides is not None
    if math.prod(filter(None, shape)) > MOST_ELEMENTS:
        raise ValueError(f"a tensor of shape {shape} cannot fit: the limit is {MOST_ELEMENTS} elements")
    if storage_id == numel == itemsize == 0:
        return View(tensor_id, (-1 - tensor_id, ""), 0, tuple(shape), (0,) * len(shape), dtype, True)
    if (numel, itemsize) != (math.prod(shape), dtype.itemsize):
        raise ValueError(f"a tensor of {numel} items of {itemsize} bytes cannot be {dtype} of shape {shape}")
    if not known:
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    elif not _are_sizes(strides) or len(strides) != len(shape):
        raise ValueError(f"a tensor of shape {shape} cannot have the strides {reprlib.repr(strides)}")
    return View(tensor_id, (storage_id, device), offset, tuple(shape), tuple(strides), dtype, known)


def _are_sizes(value: Any) -> bool:
    short = isinstance(value, list) and len(value) <= MOST_DIMENSIONS
    return short and all(type(number) is int and 0 <= number < 2**63 for number in value)
