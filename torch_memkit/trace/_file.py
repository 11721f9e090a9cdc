"""From a file to its JSON, with an error for each way in which trace files go wrong."""

import gzip
import json
import re
import zlib
from pathlib import Path
from typing import Any

from torch_memkit._sizes import format_size

LARGEST_TRACE = 2 << 30  # Of JSON. A training step of ResNet-50 takes 4 MiB.
KNOWN_SCHEMAS = ("1.0.1", "1.0.2", "1.0.3", "1.0.4", "1.1.0", "1.1.1")

_CUT_TOKEN = re.compile(r"[-+.\w]{0,8}\s*")
_TAR_MAGICS, _TAR_MAGIC_AT = (b"ustar\0", b"ustar  \0"), 257


def read_document(path: Path) -> tuple[str, list[Any]]:
    """The schema version and the raw nodes."""
    match _parse(_read(path)):
        case {"nodes": list(nodes)} as document:
            return str(document.get("schema", "none"))[:60], nodes
        case {"traceEvents": _} | [{"ph": _}, *_]:
            raise ValueError(
                "it is a Kineto trace, from export_chrome_trace, which has timings but no tensors. "
                "Record with torch.profiler.ExecutionTraceObserver."
            )
        case {"schema": version}:
            raise ValueError(f"it has the schema {str(version)[:60]!r} and no list of 'nodes'.")
        case _:
            raise ValueError("it is JSON, but not an execution trace: it has no list of 'nodes'.")


def _read(path: Path) -> bytearray:
    if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
        raise ValueError("it is not a regular file.")
    limit = f"the limit is {format_size(LARGEST_TRACE)} of JSON. Record fewer steps."
    if path.stat().st_size > LARGEST_TRACE:
        raise ValueError(f"it has {format_size(path.stat().st_size)}, and {limit}")
    text = bytearray()
    with path.open("rb") as file:
        source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        try:
            while chunk := source.read1(1 << 24):
                text += chunk
                if len(text) > LARGEST_TRACE:
                    raise ValueError(f"it unpacks to too much: {limit}")
        except EOFError:
            raise ValueError(f"it is cut short: its gzip stream stops at byte {file.tell()}.") from None
        except (zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"its gzip stream is damaged after {len(text)} bytes of JSON: {error}.") from error
    return text


def _parse(text: bytearray) -> Any:
    if not text:
        raise ValueError("it is empty. The observer writes the file when unregister_callback() is called.")
    if text.startswith(_TAR_MAGICS, _TAR_MAGIC_AT):
        raise ValueError("it is a tar archive. Unpack it with `tar -xf`, and give the JSON file inside.")
    if text.startswith(b"PK\x03\x04"):
        raise ValueError("it is a zip archive. Unpack it, and give the JSON file inside.")
    try:
        return json.loads(text, strict=False)  # The observer does not escape a tab or a line end in a name.
    except RecursionError:
        raise ValueError("its JSON is nested too deeply.") from None
    except UnicodeError as error:
        raise ValueError(f"it is not JSON text: {error}.") from error
    except json.JSONDecodeError as error:
        raise ValueError(_explain(error)) from error


def _explain(error: json.JSONDecodeError) -> str:
    place = f"line {error.lineno}, column {error.colno}"
    near = error.doc[max(error.pos - 40, 0) : error.pos + 40]
    if error.doc.count('"schema"') > 1:
        return f"it holds more than one trace, and its JSON breaks at {place}. Give each process its own file."
    # The parser stops at the start of the token that was cut, which is short unless it is a string.
    last_token = error.msg != "Extra data" and _CUT_TOKEN.fullmatch(error.doc, error.pos)
    if last_token or error.msg.startswith("Unterminated string"):
        return f"it is cut short at {place}. The observer finishes the file when unregister_callback() is called."
    hint = " The observer does not escape quotes or backslashes in names: rename that record_function."
    in_name = '"name"' in error.doc[max(error.doc.rfind("\n", 0, error.pos), error.pos - 200, 0) : error.pos]
    return f"its JSON is damaged at {place}, near {near!r}: {error.msg}.{hint if in_name else ''}"
