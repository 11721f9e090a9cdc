"""Saving and resuming keep to the budget, however the state dict is kept."""

import io
import pickle

import pytest
import safetensors.torch
import torch

import torch_memkit as memkit
from tests.pool.support import WEIGHT, compare, fitted, network, train
from tests.support import assert_same, run_python

pytestmark = pytest.mark.filterwarnings("error:fit")

SAVERS = {
    "torch.save": lambda model, state, path: torch.save(state, path),
    "the module": lambda model, state, path: torch.save(model, path),
    "safetensors": lambda model, state, path: safetensors.torch.save_file(state["model"], path),
    "pickle": lambda model, state, path: path.write_bytes(pickle.dumps(state)),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_a_checkpoint_that_is_kept_does_not_end_the_budget(saver, tmp_path):
    def program(model):
        optimizer = train(model, torch.optim.Adam(model.parameters()))
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        SAVERS[saver](model, state, tmp_path / "saved")
        train(model, optimizer)
        return [*state["model"].values(), *state["optimizer"]["state"][0].values()]

    compare(program)


@pytest.mark.parametrize("load", [torch.load, lambda path: torch.load(path, mmap=True), memkit.load])
def test_resuming(load, tmp_path):
    optimizer = train(plain := network(), torch.optim.Adam(plain.parameters()))
    torch.save(plain.state_dict(), tmp_path / "model"), torch.save(optimizer.state_dict(), tmp_path / "optimizer")

    def program(model):
        model.load_state_dict(load(tmp_path / "model"))
        (resumed := torch.optim.Adam(model.parameters())).load_state_dict(torch.load(tmp_path / "optimizer"))
        torch.save(resumed.state_dict(), io.BytesIO())
        train(model, resumed)
        return list(model.parameters())

    compare(program, outside=WEIGHT)


def test_what_is_loaded_shares_memory_as_it_did_when_it_was_saved():
    whole = torch.arange(20_000.0)
    torch.save([whole, whole[5:].view(-1, 5).t(), whole.untyped_storage().clone()], file := io.BytesIO())
    torch.save([whole, whole._typed_storage()], with_storage := io.BytesIO())
    model = fitted()
    first, view, storage = torch.load(io.BytesIO(file.getvalue()))
    assert memkit.is_lazy(first) and storage.nbytes() == whole.nbytes and view._base is None
    assert_same(view, whole[5:].view(-1, 5).t())
    first[5] = -1
    assert view[0, 0] == -1
    first, typed = torch.load(io.BytesIO(with_storage.getvalue()))
    first[0] = 7
    assert torch.empty(0).set_(typed._untyped_storage)[:2].tolist() == [7, 1]
    del model


def test_torch_is_as_it_was_once_the_last_budget_has_ended():
    run_python("""
        import torch_memkit._compat.saving
        owners = torch.Tensor, torch.UntypedStorage, torch.nn.Parameter, torch._utils, torch.serialization
        def functions():
            return [{k: v for k, v in vars(owner).items() if callable(v)} for owner in owners]
        torch_memkit._compat.saving.open_files_late()  # This one is for good.
        before = functions()
        plans = [memkit.fit(torch.nn.Linear(2, 2)) for _ in range(2)]
        plans[0].remove()
        assert functions() != before
        plans[1].remove()
        assert functions() == before
    """)


def test_a_model_can_be_saved_when_the_spill_folder_is_full():
    run_python("""
        import io, pytest, resource
        from tests.pool.support import *

        torch.set_num_threads(1)
        model, plain = fitted(), network()
        optimizers = [train(each, torch.optim.Adam(each.parameters())) for each in (model, plain)]
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
        with pytest.raises(RuntimeError, match="cannot write a temporary file"):
            model(rows())
        files = [io.BytesIO(), io.BytesIO()]
        for each, optimizer, file in zip((model, plain), optimizers, files):
            torch.save([each.state_dict(), optimizer.state_dict()], file)
        assert files[0].getvalue() == files[1].getvalue()
    """)


@pytest.mark.real_memory
@pytest.mark.parametrize("library", ["torch", "safetensors"])
def test_the_process_keeps_to_the_budget_while_it_saves_and_loads(library, tmp_path):
    run_python(f"""
        import safetensors.torch
        from benchmarks.measure import MiB, PeakMemory
        from tests.pool.support import fitted

        save, load = torch.save, torch.load
        if {library == "safetensors"}:
            save, load = safetensors.torch.save_file, safetensors.torch.load_file
        model = fitted(16 * MiB, lambda: torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(48))))
        model(torch.ones(1024)).sum().backward()
        with PeakMemory() as peak:
            save(state := model.state_dict(), {str(tmp_path / "saved")!r})
            model.load_state_dict(load({str(tmp_path / "saved")!r}))
        assert peak.bytes < 48 * MiB, peak.bytes / MiB  # The weights take 192.
    """)
