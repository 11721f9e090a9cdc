"""Reading one checkpoint file's table of contents, as lazy tensors that stand for its weights."""

import io
import json
import math
import os
import pickle
import struct
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch

from torch_memkit import _compat, _nested
from torch_memkit._native import _C

LARGEST_JSON = 100_000_000  # The safetensors format's own limit. A model with a million tensors stays below it.

# How a file starts that is not an archive: with a magic number, pickled.
_BEFORE_ZIP = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


def read_file(path: Path) -> dict[str, torch.Tensor]:
    """The format is told by the contents, not by the name."""
    with open_regular(path) as file:
        # Before anything is read, so that a change from here on is noticed.
        stable = _C.StableFile.watch(file.fileno(), os.fsencode(path.absolute()))
        start = file.read(64)
        file.seek(0)
        try:
            if b"version https://git-lfs" in start:
                raise ValueError("it is a Git LFS pointer, not the weights. Run `git lfs pull`.")
            if start[8:9] == b"{":
                return _read_safetensors(file, stable)
            if start.startswith((b"PK\x03\x04", b"\x80")):
                return _read_torch(file, stable)
            raise ValueError("it is neither a safetensors file nor one from torch.save." if start else "it is empty.")
        except ValueError as error:
            raise ValueError(f"cannot read {path}: {error}") from error


def open_regular(path: Path) -> IO[bytes]:
    if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
        raise ValueError(f"cannot read {path}: it is not a regular file.")
    return path.open("rb")


def parse_json(text: bytes) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError("its JSON is nested too deeply.") from None
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"its JSON is damaged: {error}.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) != value:
            raise ValueError(f"it lists {key!r} twice, with different values.")
    return result


def _read_safetensors(file: IO[bytes], stable: "_C.StableFile") -> dict[str, torch.Tensor]:
    """The safetensors library does not say where a tensor lies, so the header is read here."""
    size, header_size = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    if header_size > LARGEST_JSON:
        raise ValueError(f"its header claims {header_size} bytes, and the limit is {LARGEST_JSON}.")
    if 8 + header_size > size:
        raise ValueError(f"it is cut short: its header alone needs {8 + header_size} bytes, and it has {size}.")
    header = parse_json(file.read(header_size))
    header.pop("__metadata__", None)
    entries = sorted((_safetensors_entry(name, fields) for name, fields in header.items()), key=lambda e: e[:2])
    tensors, data_start, position = {}, 8 + header_size, 0
    for begin, end, name, like in entries:
        if begin != position:
            raise ValueError(f"{name!r} overlaps the tensor before it, or leaves a gap.")
        if data_start + end > size:
            raise ValueError(f"it is cut short: {name!r} ends at byte {data_start + end}, and the file has {size}.")
        tensors[name] = _C.tensor_in_file(stable, data_start + begin, end - begin, like)
        position = end
    if data_start + position != size:
        raise ValueError(f"it has {size - data_start - position} bytes after its last tensor.")
    return tensors


def _safetensors_entry(name: str, fields: Any) -> tuple[int, int, str, torch.Tensor]:
    match fields:
        case {"dtype": str(kind), "shape": list(shape), "data_offsets": [int(begin), int(end)]} if len(
            shape
        ) <= 64 and all(type(number) is int and 0 <= number < 2**62 for number in (*shape, begin, end)):
            if kind not in _DTYPES:
                raise ValueError(f"{name!r} has the dtype {kind!r}, which is not supported.")
            if math.prod(shape) * _DTYPES[kind].itemsize != end - begin or math.prod(filter(None, shape)) >= 2**59:
                raise ValueError(f"{name!r} has {end - begin} bytes, which does not fit {kind} of shape {shape}.")
            return begin, end, name, torch.empty(shape, dtype=_DTYPES[kind], device="meta")
    raise ValueError(f"the header's entry for {name!r} needs a dtype, a shape and two offsets.")


def _read_torch(file: IO[bytes], stable: "_C.StableFile") -> dict[str, torch.Tensor]:
    records = _plain_records(file)
    if records is not None:
        tensors = {name: _locate(like, records, stable) for name, like in _load(file, "meta").items()}
        if all(tensor is not None for tensor in tensors.values()):
            return tensors  # type: ignore[return-value]
    # The format from before torch 1.6, a repacked archive, or unusual tensors: these can only be read whole.
    return _load(file, "cpu")


def _plain_records(file: IO[bytes]) -> dict[int, int] | None:
    """The size of each record by its offset, if the archive holds the bytes as they lie in memory."""
    if file.read(2) != b"PK":
        return None
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            if any(member.compress_type != zipfile.ZIP_STORED for member in members):
                return None
            order = next((archive.read(m).decode() for m in members if m.filename.endswith("/byteorder")), "little")
        records = {}
        for member in members:
            lengths = struct.unpack("<HH", os.pread(file.fileno(), 4, member.header_offset + 26))
            records[member.header_offset + 30 + sum(lengths)] = member.file_size
    except (zipfile.BadZipFile, struct.error, NotImplementedError, OSError) as error:
        raise ValueError(f"it is cut short or damaged ({error}).") from error
    return records if order == sys.byteorder else None


def _locate(like: torch.Tensor, records: dict[int, int], stable: "_C.StableFile") -> torch.Tensor | None:
    if not _nested.is_plain(like) or not like.is_meta or like.is_conj() or like.is_neg():
        return None
    offset, nbytes = _compat.offset_in_checkpoint(like), like.untyped_storage().nbytes()
    # Torch works the offsets out from its own layout, so they are checked against the archive's.
    if offset is None or records.get(offset) != nbytes:
        return None
    tensor: torch.Tensor = _C.tensor_in_file(stable, offset, nbytes, like)
    return tensor


def _load(file: IO[bytes], device: str) -> dict[str, torch.Tensor]:
    file.seek(0)
    try:
        stored = torch.load(file, map_location=device, weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        if os.pread(file.fileno(), len(_BEFORE_ZIP), 0) == _BEFORE_ZIP and not _reads_files_from_before_zip():
            raise ValueError(
                f"it has the format from before torch 1.6, which torch {torch.__version__} no longer reads safely. "
                "Load it with an older torch, and save it again."
            ) from error
        raise ValueError("it holds more than weights, or is damaged. Save a model's state_dict().") from error
    except Exception as error:
        raise ValueError(f"it is cut short or damaged ({type(error).__name__}: {error}).") from error
    if not isinstance(stored, Mapping):
        raise ValueError(f"it holds a {type(stored).__name__}, not a state dict.")
    for name, value in stored.items():
        if not (isinstance(name, str) and isinstance(value, torch.Tensor)):
            raise ValueError(f"its entry {name!r} is a {type(value).__name__}, not a tensor. Save a flat state dict.")
    return dict(stored)


def _reads_files_from_before_zip() -> bool:
    empty = io.BytesIO()
    torch.save({}, empty, _use_new_zipfile_serialization=False)
    try:
        torch.load(io.BytesIO(empty.getvalue()), weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True
