"""A file that tensors are bound to is saved over, overwritten, touched or deleted."""

import contextlib
import fcntl
import multiprocessing
import os
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

import torch_memkit as memkit
from tests.support import assert_same, assert_same_module, run_python
from tests.weights.models import lazily, network, saved_and_bound

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def save_to_open_file(state, path):
    with open(path, "wb") as file:
        torch.save(state, file)


def save_in_a_child(state, path):
    child = multiprocessing.get_context("fork").Process(target=torch.save, args=(state, path))
    child.start(), child.join()
    assert child.exitcode == 0


def save_through_a_link(state, path):
    (link := path.with_name("latest")).symlink_to(path)
    torch.save(state, link)


@contextlib.contextmanager
def without_a_lease(path):
    """A file that another process has open for writing cannot be leased, and nor can one on NFS."""
    with path.open("r+b") as file:
        holder = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[file.fileno()])
    with holder:
        with path.open("rb") as file, pytest.raises(OSError):
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        yield


CONDITIONS = {
    "leased": lambda path: contextlib.nullcontext(),
    "not leased": without_a_lease,
    "open for writing": lambda path: path.open("r+b"),
}


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("save", [torch.save, save_file, save_to_open_file, save_in_a_child, save_through_a_link])
def test_saving_over_the_bound_file_keeps_the_old_weights_and_writes_a_whole_file(save, condition, tmp_path):
    saved, path = network(), tmp_path / "weights"
    (save_file if save is save_file else torch.save)(saved.state_dict(), path)
    saving, bystander = lazily(network), lazily(network)
    with CONDITIONS[condition](path):
        memkit.lazy_load(saving, path), memkit.lazy_load(bystander, path)
        saving[0].bias.data.fill_(5)
        save(saving.state_dict(), path)
    if (save, condition) != (save_in_a_child, "not leased"):  # To the parent, that is another process's write.
        assert_same_module(bystander, saved)
    saved[0].bias.data.fill_(5)
    for key, tensor in (load_file if save is save_file else torch.load)(path).items():
        assert_same(tensor, saved.state_dict()[key])


@pytest.mark.parametrize("save", [torch.save, save_to_open_file])
def test_a_save_whose_tensors_cannot_be_read_leaves_the_file_as_it_is(save, tmp_path):
    torch.save(network().state_dict(), path := tmp_path / "last.pt")
    os.utime(path, (0, 0))
    with without_a_lease(path):
        state = memkit.load(path)
        subprocess.run(f"echo newer >> {path}", shell=True, check=True)
    newer = path.read_bytes()
    with pytest.raises(RuntimeError, match=r"has changed (it )?since"):
        save(state, path)
    assert path.read_bytes() == newer


def test_with_no_room_for_the_copy_the_save_is_refused_and_the_file_stays(tmp_path):
    run_python(f"""
        import pytest, resource

        torch.save({{"weight": torch.arange(1e5)}}, path := {str(tmp_path / "last.pt")!r})
        state = memkit.load(path)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
        with pytest.raises((RuntimeError, OSError), match="last.pt"):
            torch.save({{"step": 1}}, path)
        assert torch.load(path)["weight"].equal(state["weight"])
    """)


@pytest.mark.parametrize("command", [": > model.safetensors", "rm model.safetensors"])
def test_another_process_may_overwrite_or_delete_the_file(command, tmp_path):
    model, saved = saved_and_bound(network, tmp_path)
    subprocess.run(command, shell=True, cwd=tmp_path, check=True, timeout=30)
    assert_same_module(model, saved)


@pytest.mark.parametrize("command", ["truncate -s 600", "dd if=/dev/zero count=6 conv=notrunc status=none 1<>"])
def test_a_change_that_cannot_be_held_back_is_an_error(command, tmp_path):
    model, path = lazily(network), tmp_path / "model.safetensors"
    save_file(network().state_dict(), path)
    os.utime(path, (0, 0))
    with without_a_lease(path):
        memkit.lazy_load(model, path)
        subprocess.run(f"{command} {path}", shell=True, check=True)
    with pytest.raises(RuntimeError, match=r"model\.safetensors has changed since"):
        model(torch.ones(2, 16))
    assert memkit.is_lazy(model[0].weight)


@pytest.mark.parametrize("then", ["true", "touch model.safetensors", ": > model.safetensors"])
def test_reads_go_on_after_the_file_is_touched(then, tmp_path):
    model, saved = saved_and_bound(network, tmp_path)
    os.utime(tmp_path / "model.safetensors", (1, 1))
    assert_same(model[0].weight, saved[0].weight)
    with subprocess.Popen(then, shell=True, cwd=tmp_path):
        assert_same(model[0].bias, saved[0].bias)
    assert_same_module(model, saved)
