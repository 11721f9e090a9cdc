import copy
import gzip
import io
import json
import os
import random
import tarfile
import zipfile

import pytest
import torch

import torch_memkit as memkit
from tests.trace import workloads
from tests.trace.traces import Tensor, document, record, write
from torch_memkit.trace import _file

ADD = ("add.Tensor", [Tensor(1, 4, 4), Tensor(2, 4, 4), 1], [Tensor(3, 4, 4)])
TEXT = json.dumps(document(ADD, ADD), indent=1)


def outcome(path):
    report = memkit.replay(path, lazy=True, recycle=True)
    return report.operator_calls, report.skipped, report.peak_bytes


def replay_bytes(folder, content, name="trace.json"):
    (folder / name).write_bytes(content)
    return outcome(folder / name)


def changed(path, value):
    """The trace, with the field at `path` in its first node replaced."""
    trace = holder = json.loads(TEXT)
    *parents, last = ("nodes", 0, *path)
    for key in parents:
        holder = holder[key]
    holder[last] = value
    return json.dumps(trace).encode()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("TRACE.JSON.GZ", gzip.compress(TEXT.encode())),
        ("unpacked.json.gz", TEXT.encode()),
        ("windows.json", TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("powershell.json", TEXT.encode("utf-16")),
        ("future.json", TEXT.replace("1.1.1-chakra", "7.0.0-chakra").encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_saved_another_way_gives_the_same_result(name, content, tmp_path):
    assert replay_bytes(tmp_path, content, name) == ({"aten::add": 2}, {}, 192)


def test_nodes_sorted_by_another_tool_give_the_same_result(tmp_path):
    path = record(tmp_path / "recorded.json", workloads.convolutional())
    trace = json.loads(path.read_text())
    trace["nodes"].sort(key=lambda node: node["id"])
    assert replay_bytes(tmp_path, json.dumps(trace).encode()) == outcome(path)


def archived(kind):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("trace.json", TEXT)
    else:
        with tarfile.open(fileobj=file, mode=kind) as archive:
            (member := tarfile.TarInfo("trace.json")).size = len(TEXT)
            archive.addfile(member, io.BytesIO(TEXT.encode()))
    return file.getvalue()


DAMAGED = {
    "tar": (archived("w"), "a tar archive. Unpack it"),
    "tar.gz": (archived("w:gz"), "a tar archive. Unpack it"),
    "zip": (archived("zip"), "a zip archive. Unpack it"),
    "empty": (b"", "it is empty"),
    "cut": (TEXT[:700].encode(), r"cut short at line \d+, column \d+"),
    "cut-gzip": (gzip.compress(TEXT.encode())[:100], "cut short: its gzip stream stops at byte 100"),
    "bad-gzip": (gzip.compress(TEXT.encode())[:-8] + bytes(8), "gzip stream is damaged"),
    "two": ((TEXT + "\n" + TEXT).encode(), f"more than one trace.* line {TEXT.count(chr(10)) + 2},"),
    "overwritten": ((TEXT[:500] + TEXT).encode(), r"more than one trace.* line \d+"),
    "same-id": (changed(["id"], 3), "node 3 .* two traces"),
    "quote": (TEXT.replace("aten::add", 'say "hi"', 1).encode(), "line 6.* does not escape quotes"),
    "comma": (TEXT[:-2].encode() + b",}", r"damaged at line \d+"),
    "kineto": (b'{"schemaVersion": 1, "traceEvents": []}', "Kineto trace"),
    "other-json": (b"[1]", "not an execution trace"),
    "binary": (b"\x80\x04\x95pickle", "not JSON text"),
    "deep": (b"[" * 200_000, "nested too deeply"),
    "unknown-schema": (b'{"schema": "9.0", "nodes": [{"id": 1, "name": "x"}]}', "schema '9.0' is not known.* node 1"),
    "cycle": (TEXT.replace('deps": 1', 'deps": 3', 1).replace('deps": 1', 'deps": 2').encode(), "own ancestor"),
    "offset": (changed(["inputs", "values", 0, 2], -4), "node 2 .* whole numbers"),
    "stride": (changed(["inputs", "strides", 0], [4, -1]), r"node 2 .* strides \[4, -1\]"),
    "shape": (changed(["inputs", "shapes", 0], [4, 5]), r"node 2 .* 16 items .* \[4, 5\]"),
    "columns": (changed(["inputs", "types"], []), "node 2 .* not lists of one length"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_gets_the_cause_and_the_place(name, tmp_path):
    content, message = DAMAGED[name]
    with pytest.raises(ValueError, match=f"cannot read .*trace.json: .*{message}"):
        replay_bytes(tmp_path, content)


def test_a_file_cut_anywhere_is_called_cut_short(tmp_path):
    for length in range(1, len(TEXT), 7):
        with pytest.raises(ValueError, match="cut short"):
            replay_bytes(tmp_path, TEXT[:length].encode())


def test_any_field_replaced_by_junk_is_replayed_skipped_or_refused(tmp_path):
    def paths(value, path=()):
        keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
        return [path, *(found for key in keys for found in paths(value[key], (*path, key)))]

    junk = [None, True, -1, 0, 2**70, 1.5, "", "<x>", "Tensor(float)", [], [[]], [0] * 6, {}, {"name": []}]
    chance, refused = random.Random(0), 0
    for path in paths(json.loads(TEXT)["nodes"][0])[1:]:
        for value in chance.sample(junk, 5):
            try:
                replayed, skipped, _ = replay_bytes(tmp_path, changed(path, copy.deepcopy(value)))
                assert sum(replayed.values()) + sum(skipped.values()) in (1, 2)
            except ValueError as error:
                assert "cannot read" in str(error)
                refused += 1
    assert refused > 100


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_size_limit_holds_after_unpacking(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(_file, "LARGEST_TRACE", 1 << 16)
    with pytest.raises(ValueError, match=r"the limit is 64\.0 KiB"):
        replay_bytes(tmp_path, pack(TEXT.encode() + b" " * (1 << 16)))


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a regular file"):
        memkit.replay(tmp_path / "pipe")


@pytest.mark.parametrize("huge", [Tensor(9, 2**20, 2**19), Tensor(9, 4, offset=2**50), Tensor(9, 4, strides=[2**61])])
def test_a_tensor_that_cannot_fit_is_named_before_anything_runs(huge, tmp_path):
    with pytest.raises(torch.OutOfMemoryError, match=r"node 3 \('aten::neg_'\) has a tensor of .* TiB"):
        memkit.replay(write(tmp_path, ADD, ("neg_", [huge], [huge])))


def test_operators_that_touch_files_are_refused(tmp_path):
    victim = str(tmp_path / "victim")
    calls = [
        ("from_file", [victim, True, 4, None, None, None, None], [Tensor(1, 4)]),
        ("save", [Tensor(1, 4), victim], []),
        ("neg", [Tensor(1, 4)], [Tensor(2, 4)]),
    ]
    report = memkit.replay(write(tmp_path, *calls))
    assert report.skip_reasons == {
        "aten::from_file": "refused, because it touches files (node 2)",
        "aten::save": "refused, because it touches files (node 3)",
    }
    assert report.replayed == 1 and not os.path.exists(victim)


IMAGES, CHANNELS = Tensor(1, 2, 3, 4, 4), Tensor(2, 3)
SKIPPED = {
    "aten::__class__": ([], "no such operator"),
    "aten::manual_seed": ([1], "no such operator"),
    "vision::nms": ([], "not an aten operator"),
    "aten::neg": ([IMAGES, 1], "2 arguments do not suit"),
    "aten::mm": ([Tensor(1, 2, 3), Tensor(2, 2, 3)], "mat1 and mat2 shapes cannot be multiplied"),
    "aten::cat": ([[CHANNELS] * 4097, 0], "cut after 4096 items"),
    "aten::zeros": ([[2**33], None, None, "cpu", False], "larger than its recorded result"),
    "aten::ones": ([[4], 99, None, "cpu", False], "'dtype' is out of range"),
    "aten::native_channel_shuffle": ([IMAGES, 0], "'groups' is out of range"),
    "aten::native_batch_norm_backward": (
        [IMAGES, IMAGES, CHANNELS, None, None, Tensor(3, 1), CHANNELS, True, 0.1, [True] * 3],
        "'save_mean' has the shape [1]",
    ),
}


@pytest.mark.parametrize("name", SKIPPED)
def test_a_call_that_cannot_run_is_counted_with_its_reason_and_the_rest_goes_on(name, tmp_path):
    inputs, reason = SKIPPED[name]
    path = write(tmp_path, (name, inputs, [Tensor(8, 4)]), ("exp", [Tensor(8, 4)], [Tensor(9, 4)]))
    report = memkit.replay(path, iterations=2)
    assert (report.replayed, report.skipped) == (2, {name: 2})
    assert reason in report.skip_reasons[name]
