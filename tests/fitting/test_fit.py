import copy
import functools
import gc
import os
import re
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_memkit as memkit
from tests.checkpoint.heads import LOGITS, LanguageModel
from tests.fitting.support import (
    ADAMW,
    BUDGET,
    assert_same_training,
    batch,
    clipped_step,
    compare,
    loss_of,
    network,
    train,
)
from tests.support import MiB, assert_same, assert_same_module, interruptions, run_python
from tests.weights.models import network as small_network

pytestmark = pytest.mark.filterwarnings("error:fit")


def test_a_tied_head_with_its_logits_in_pieces():
    def step(model, optimizer, _):
        loss = model()[0]
        loss.backward()
        optimizer.step(), optimizer.zero_grad()
        with torch.no_grad():
            return torch.stack([loss, model()[0]])

    def build():
        torch.manual_seed(0)
        return LanguageModel(tied=True)

    assert "Logits: in pieces" in str(compare(step=step, build=build, budget=LOGITS // 2))


def test_the_smallest_budget_is_named_at_the_first_step_and_works():
    memkit.fit(model := network(), 1000)
    with pytest.raises(torch.OutOfMemoryError, match=r"aten::\w+ needs .* at once, and the smallest budget") as refusal:
        loss_of(model)
    smallest = int(re.search(r"works is (\d+)", str(refusal.value))[1])
    assert compare(budget=smallest).predicted_peak <= smallest < BUDGET
    assert smallest < compare(budget="min", holds=False).predicted_peak < BUDGET // 2


def test_a_refusal_of_auto_checkpoint_names_the_models_own_checkpointing():
    model = network()
    model[1].forward = functools.partial(checkpoint, model[1].forward, use_reentrant=False)
    memkit.auto_checkpoint(model, 1000)
    with pytest.raises(ValueError, match="turn gradient_checkpointing off"):
        loss_of(model)


def test_a_larger_batch_later_runs_with_one_warning():
    def step(model, optimizer, index):
        model(batch(2048 if index else 64)).square().mean().backward()
        optimizer.step()
        return model[0].up.bias.detach().clone()

    with pytest.warns(UserWarning, match="goes over its budget") as told:
        compare(step=step, holds=False)
    assert len(told) == 1


def test_with_no_budget_it_takes_what_is_free():
    assert compare(budget=None, holds=False).moved_bytes == 0


def test_inference_alone():
    model, plain = network().eval(), network().eval()
    plan = memkit.fit(model, MiB)
    for mode in (torch.inference_mode, torch.no_grad, torch.no_grad):
        with mode():
            assert_same(loss_of(model), loss_of(plain))
    assert plan.predicted_peak <= MiB and 0 < plan.moved_bytes <= 2.02 * MiB


def test_it_replaces_other_budgets_and_remove_gives_back_a_plain_model():
    model, plain = network(), network()
    memkit.offload_weights(model, "min"), memkit.auto_checkpoint(model[0], 1), memkit.fit(model, 1)
    plan = memkit.fit(model, BUDGET)
    ours, theirs = train(model), train(plain)
    for net in (model, plain):
        torch.manual_seed(2), loss_of(net).backward()
    assert all(f"{kind}: " in str(plan) for kind in ("Weights", "Gradients", "Optimizer state", "Buffers"))
    plan.remove(), plan.remove()
    assert not memkit.is_lazy([model, ours[0].state]) and sorted(vars(model[0])) == sorted(vars(plain[0]))
    for net, (optimizer, results) in ((model, ours), (plain, theirs)):
        torch.manual_seed(3), results.append(clipped_step(net, optimizer, 0))
    assert_same_training(model, ours, plain, theirs)


def test_saving_and_resuming(tmp_path):
    def resumed(prepare):
        prepare(model := network())
        optimizer, _ = train(model, steps=2)
        torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "saved")
        clipped_step(model, optimizer, 0)
        again = network()
        assert memkit.is_lazy(model[0].up.weight) == bool(prepare(again))
        weights, state = torch.load(tmp_path / "saved")
        again.load_state_dict(weights)
        return again, train(again, lambda weights: (new := ADAMW(weights), new.load_state_dict(state))[0])

    assert_same_training(*resumed(lambda model: memkit.fit(model, BUDGET)), *resumed(lambda model: None))


def test_code_that_keeps_an_address_gets_right_results_and_is_named_once():
    def step(model, optimizer, index):
        result = clipped_step(model, optimizer, index)
        step.array = model[1].up.weight.detach().numpy()
        step.array[0] = index
        return result

    with pytest.warns(UserWarning, match=r"cannot move 256.0 KiB.*1\.up\.weight") as told:
        compare(step=step)
    assert len(told) == 1


def test_mistakes_change_nothing(tmp_path):
    model = network()
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="spill_dir"):
        memkit.fit(model, BUDGET, spill_dir=tmp_path / "file")
    with pytest.raises(ValueError, match="as a size"):
        memkit.fit(model, "lots")
    with pytest.raises(TypeError, match="Module"):
        memkit.fit([model])
    assert not memkit.is_lazy(model)
    expected = small_network(8, 1)
    for small in interruptions(lambda: copy.deepcopy(expected), lambda small: memkit.fit(small, 200)):
        assert memkit.is_lazy(small) == ("forward" in vars(small))
        assert_same_module(small, expected)


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a tmpfs")
def test_a_spill_dir_that_is_memory_gets_a_warning():
    with pytest.warns(UserWarning, match="tmpfs"):
        memkit.fit(nn.Linear(2, 2), MiB, spill_dir="/dev/shm")


def test_files_have_no_name_and_go_with_the_model(tmp_path):
    def open_files():
        return [
            link for link in os.scandir("/proc/self/fd") if os.path.islink(link) and str(tmp_path) in os.readlink(link)
        ]

    memkit.fit(model := network(), BUDGET, spill_dir=tmp_path)
    train(model, steps=1)
    assert open_files() and not list(tmp_path.iterdir())
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None and not open_files()


def test_a_full_disk_is_an_error_that_corrupts_nothing():
    run_python("""
        import pytest, resource
        from tests.fitting.support import *

        model, plain = network(), network()
        memkit.fit(model, BUDGET)
        ours, theirs = train(model, steps=1), train(plain, steps=1)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        with pytest.raises(RuntimeError, match="cannot write a temporary file"):
            loss_of(model.eval())
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert_same_training(model, ours, plain, theirs)
    """)


@pytest.mark.real_memory
def test_the_process_keeps_to_the_budget_and_saving_takes_no_private_memory(tmp_path):
    run_python(f"""
        from safetensors.torch import save_file
        from benchmarks.measure import MiB, PeakMemory, resident_bytes
        from tests.fitting.support import network, train
        from tests.weights.models import lazily

        memkit.fit(small := network(), 2 * MiB), train(small)
        widths = [128, *[1024] * 25]
        model = lazily(lambda: torch.nn.Sequential(*map(torch.nn.Linear, widths, widths[1:])))
        before = resident_bytes("RssAnon")
        with PeakMemory() as peak:
            memkit.fit(model, 48 * MiB)
            optimizer, _ = train(model)
        assert peak.bytes < 1.15 * 48 * MiB + 32 * MiB, peak.bytes / MiB
        held = model.state_dict(), optimizer.state_dict()
        save_file(held[0], {str(tmp_path / "weights")!r}), torch.save(held[1], {str(tmp_path / "state")!r})
        assert resident_bytes("RssAnon") - before < 1.15 * 48 * MiB + 32 * MiB
    """)


@pytest.mark.parametrize("tool", [memkit.fit, memkit.offload_weights])
def test_a_model_that_was_built_in_inference_mode(tool):
    with torch.inference_mode():
        model, plain = network().eval(), network().eval()
        handle = tool(model, MiB)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            assert_same(loss_of(model), loss_of(plain))
    handle.remove()
    with torch.no_grad():
        assert_same(loss_of(model), loss_of(plain))


def test_materializing_in_inference_mode_leaves_a_model_that_trains():
    model = memkit.lazy_alloc()(small_network)()
    with torch.inference_mode():
        memkit.materialize(model, dtype=torch.float64)
    model(torch.eye(16, dtype=torch.float64)).square().sum().backward()
    assert model[0].weight.grad.any()
