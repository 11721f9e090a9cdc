"""A dry run leaves the user's files as they were, and its script reads back what it wrote."""

import contextlib
import errno
import io
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import torch

import torch_memkit as memkit
from tests.support import ROOT
from tests.tracking.support import Net

pytestmark = pytest.mark.filterwarnings("ignore:a dry run keeps no file", "ignore:.*fork")


def contents(folder):
    """All that can be seen below the folder."""
    found = {}
    for entry in os.scandir(folder):
        if entry.is_symlink():
            found[entry.name] = "link", os.readlink(entry)
        elif entry.is_dir():
            found[entry.name] = contents(entry.path)
        else:
            found[entry.name] = Path(entry).read_bytes(), entry.stat().st_mode
    return found


@contextlib.contextmanager
def dry_run_that_changes_nothing(folder):
    before = contents(folder)
    with memkit.track(dry_run=True) as record:
        yield record
    assert contents(folder) == before


def save_safetensors(state, path):
    pytest.importorskip("safetensors.torch").save_file(state, path)


def load_safetensors(path):
    return pytest.importorskip("safetensors.torch").load_file(path)


def save_to_open_file(state, path):
    with open(path, "wb") as file:
        torch.save(state, file)


def save_and_rename(state, path):
    torch.save(state, f"{path}.new")
    os.replace(f"{path}.new", path)


def save_with_a_backup(state, path):
    os.replace(path, f"{path}.bak")
    torch.save(state, path)
    os.remove(f"{path}.bak")


def save_into_a_new_folder(state, path):
    shutil.rmtree(path.parent)
    path.parent.mkdir()
    torch.save(state, path)


def save_through_memory(state, path):
    torch.save(state, buffer := io.BytesIO())
    path.write_bytes(buffer.getvalue())


def save_from_a_thread(state, path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.save, state, path).result()


def save_arrays(state, path):
    with open(path, "wb") as file:
        numpy.savez(file, **{name: tensor.cpu().numpy() for name, tensor in state.items()})


CHECKPOINTS = {
    "torch": (torch.save, torch.load),
    "safetensors": (save_safetensors, load_safetensors),
    "pickle": (lambda state, path: path.write_bytes(pickle.dumps(state)), None),
    "old format": (lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False), None),
    "NumPy": (save_arrays, lambda path: dict(numpy.load(path))),
    **{
        save.__name__: (save, torch.load)
        for save in (
            save_to_open_file,
            save_and_rename,
            save_with_a_backup,
            save_into_a_new_folder,
            save_through_memory,
            save_from_a_thread,
        )
    },
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("way", CHECKPOINTS)
def test_a_checkpoint_survives_and_the_script_reads_its_own(way, device, tmp_path):
    (save, load), path = CHECKPOINTS[way], tmp_path / "run" / "best"
    path.parent.mkdir()
    torch.save(torch.ones(3), path)
    with dry_run_that_changes_nothing(tmp_path) as record:
        state = Net().to(device).state_dict()
        save(state, path)
        assert path.stat().st_size > sum(tensor.nbytes for tensor in state.values())
        if load:
            assert {name: tuple(t.shape) for name, t in load(path).items()} == {n: t.shape for n, t in state.items()}
    assert f"Not written: {path}" in record.summary()


def test_a_large_checkpoint_takes_no_room(tmp_path):
    with dry_run_that_changes_nothing(tmp_path):
        torch.save({"weight": torch.empty(1 << 28)}, path := tmp_path / "model.pt")
        assert path.stat().st_size > 1 << 30 and path.stat().st_blocks * 512 < 1 << 20


def write_a_database(path):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("create table if not exists runs (loss)")
        database.execute("insert into runs values (1)")
    with contextlib.closing(sqlite3.connect(path)) as database:
        return database.execute("select count(*) from runs").fetchone()[0]


def write_a_mapping(path):
    array = numpy.memmap(path, numpy.uint8, "r+" if path.exists() else "w+", shape=9)
    array += 1
    array.flush()
    return numpy.fromfile(path, numpy.uint8)[0]


def write_from_c(path):
    count = int(path.read_text()) if path.exists() else 0
    # Torch's C++ opens the file, with no word to Python.
    torch.from_file(str(path), shared=True, size=1, dtype=torch.uint8).numpy()[0] = ord(str(count + 1))
    return int(path.read_text())


def write_text(path):
    path.write_text(str(int(path.read_text()) + 1) if path.exists() else "1")
    return int(path.read_text())


def write_in_a_forked_child(path):
    child = multiprocessing.get_context("fork").Process(target=write_text, args=(path,))
    child.start(), child.join()
    return int(path.read_text())


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    "count_up", [write_a_database, write_a_mapping, write_from_c, write_text, write_in_a_forked_child]
)
def test_any_library_counts_on_in_its_own_copy(count_up, exists, tmp_path):
    first = count_up(tmp_path / "file") if exists else 0
    with dry_run_that_changes_nothing(tmp_path):
        assert [count_up(tmp_path / "file") for _ in range(2)] == [first + 1, first + 2]


NAMES = ["a", "b", "d", "e", "d/a", "d/b", "d/d", "d/d/a", "e/a", "link", "link/a", "d/../b"]


def overwrite_the_start(path, _):
    with open(path, "r+b") as file:
        return file.write(b"x")


def create(path, _):
    with open(path, "xb") as file:
        return file.write(b"new")


def remove_by_descriptor(path, _):
    folder = os.open(os.path.dirname(path) or ".", os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.unlink(os.path.basename(path), dir_fd=folder)
    finally:
        os.close(folder)


CALLS = [
    lambda path, other: Path(path).write_text(other),
    lambda path, _: Path(path).read_bytes(),
    lambda path, _: sorted(os.listdir(path)),
    lambda path, _: (os.path.exists(path), os.path.isdir(path), os.path.islink(path)),
    lambda path, _: os.mkdir(path),
    lambda path, _: os.rmdir(path),
    lambda path, _: os.remove(path),
    lambda path, _: shutil.rmtree(path),
    lambda path, _: os.truncate(path, 2),
    lambda path, _: os.chmod(path, 0o750),
    lambda path, other: os.symlink(os.path.basename(other), path),
    *[os.replace] * 3,
    shutil.copyfile,
    overwrite_the_start,
    create,
    remove_by_descriptor,
]


def random_calls(seed):
    generator, outcomes = random.Random(seed), []
    for _ in range(40):
        index, paths = generator.randrange(len(CALLS)), generator.sample(NAMES, 2)
        try:
            outcome = CALLS[index](*paths)
        except OSError as error:
            outcome = errno.errorcode.get(error.errno)
        outcomes.append((index, paths, outcome, contents(".")))
    return outcomes


def test_random_calls_give_what_a_real_folder_gives(tmp_path, monkeypatch):
    def outcomes(root):
        for seed in seeds:
            monkeypatch.chdir(root / str(seed))
            yield from random_calls(seed)

    torch.save(torch.ones(3), tmp_path / "bound.pt")
    _bound = memkit.load(tmp_path / "bound.pt")  # Each write is then checked against that file too.
    seeds = range(60)
    for folder in (tmp_path / root / str(seed) for root in ("real", "dry") for seed in seeds):
        (folder / "d" / "d").mkdir(parents=True)
        for name in ("a", "d/a", "d/d/a"):
            (folder / name).write_text(f"old {name}")
        (folder / "link").symlink_to("d")
    expected = list(outcomes(tmp_path / "real"))
    with dry_run_that_changes_nothing(tmp_path / "dry"):
        actual = list(outcomes(tmp_path / "dry"))
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours == theirs


def test_logs_caches_and_the_report_are_written_for_real(tmp_path, monkeypatch):
    pytest.importorskip("plotly")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    (log := tmp_path / "log.txt").write_text("old\n")
    download, mapped = tmp_path / "hf" / "hub" / "blob", tmp_path / "hf" / "datasets" / "cache-0.arrow"
    with memkit.track(dry_run=True) as record:
        with log.open("a") as file:
            file.write("new\n")
        for path in (download, mapped):
            path.parent.mkdir(parents=True)
            path.write_text("bytes")
        torch.ones(1 << 20)
        record.save(tmp_path / "memory.html")
    assert (log.read_text(), download.read_text()) == ("old\nnew\n", "bytes")
    assert not mapped.parent.exists() and (tmp_path / "memory.html").stat().st_size > 0


def test_placeholders_never_reach_a_file_that_is_written_for_real(tmp_path):
    refusal = pytest.raises(RuntimeError, match="a dry run cannot save placeholders")
    with (tmp_path / "model.pt").open("wb") as file, memkit.track(dry_run=True), refusal:
        torch.save(Net().state_dict(), file)


def test_another_program_sees_a_temporary_file():
    with memkit.track(dry_run=True), tempfile.NamedTemporaryFile("w") as file:
        file.write("text"), file.flush()
        assert subprocess.check_output(["cat", file.name], text=True) == "text"


def test_a_thread_that_was_at_work_before_goes_on_saving_for_real(tmp_path):
    started, may_write = threading.Event(), threading.Event()
    saver = threading.Thread(target=lambda: (started.set(), may_write.wait(), (tmp_path / "real").write_text("saved")))
    saver.start(), started.wait()
    with memkit.track(dry_run=True):
        may_write.set(), saver.join()
    assert (tmp_path / "real").read_text() == "saved"


def test_a_dry_run_that_is_killed_has_changed_nothing(tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "config.json").write_text("old")
    code = f"""
import os, torch_memkit
with torch_memkit.track(dry_run=True):
    os.chdir({str(work)!r})
    os.rename("config.json", "config.bak"), open("config.json", "w").close(), os.mkdir("checkpoint-1")
    os.kill(os.getpid(), 9)
"""
    before, environment = contents(work), {**os.environ, "TMPDIR": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment).returncode == -signal.SIGKILL
    assert contents(work) == before


def test_the_trainer_resumes_for_real_after_a_dry_run_that_saved_and_rotated(tmp_path):
    transformers = pytest.importorskip("transformers")

    def train(steps, resume):
        config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=500, n_positions=8)
        data = [{"input_ids": row, "labels": row} for row in torch.randint(500, (16, 8))]
        options = {"use_cpu": True, "report_to": [], "max_steps": steps, "save_steps": 1, "save_total_limit": 1}
        arguments = transformers.TrainingArguments(str(tmp_path), **options)
        transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data).train(resume)
        return os.listdir(tmp_path)

    assert train(1, None) == ["checkpoint-1"]
    with dry_run_that_changes_nothing(tmp_path):
        assert train(3, True) == ["checkpoint-3"]
    assert train(2, True) == ["checkpoint-2"]
