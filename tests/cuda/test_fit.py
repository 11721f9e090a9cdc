import functools
import io
import os

import pytest
import torch
from torch import nn

import torch_memkit as memkit
from tests.checkpoint.heads import LOGITS, LOSSES, LanguageModel
from tests.cuda.support import emulator_only, workspace
from tests.cuda_emulator.controls import count
from tests.fitting.support import BUDGET, assert_same_training, batch, clipped_step, network, train
from tests.support import HAS_WRITE_HOOK, MiB, assert_same, assert_same_module, run_python

pytestmark = pytest.mark.filterwarnings("error:fit")


def with_workspace(budget):
    return budget + workspace() * 32 // 31  # The pool keeps a little below its limit.


def fitted(budget=None):
    plan = memkit.fit(model := network(), budget or with_workspace(BUDGET), device="cuda")
    return model, plan


@pytest.mark.parametrize("limit", [None, "3MiB"])
@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}])
def test_training_keeps_the_budget_and_the_bits_and_remove_brings_all_home(options, limit):
    make_optimizer = functools.partial(torch.optim.AdamW, **options)
    expected = train(plain := network("cuda"), make_optimizer)
    memkit.pinned.set_limit(limit)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    model, plan = fitted()
    actual = train(model, make_optimizer)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= with_workspace(BUDGET) + batch(64).nbytes
    assert_same_training(model, actual, plain, expected)
    plan.remove()
    assert not memkit.is_lazy([model, actual[0].state]) and model[0].up.weight.is_cpu
    assert_same(model[0].up.weight, plain[0].up.weight.cpu())


@emulator_only
def test_a_step_makes_the_host_wait_no_more_than_plain_torch():
    def syncs(model):
        optimizer, _ = train(model)
        before = count("host_syncs")
        clipped_step(model, optimizer, 0)
        return count("host_syncs") - before

    assert syncs(fitted()[0]) <= syncs(network("cuda")) + (not HAS_WRITE_HOOK)


def test_saving_takes_no_device_memory():
    # With no room for cuBLAS's workspace, which the state could have had between the steps.
    expected, (model, _) = train(plain := network("cuda")), fitted(BUDGET)
    actual = train(model)
    torch.cuda.reset_peak_memory_stats()
    before, file = torch.cuda.memory_allocated(), io.BytesIO()
    torch.save([model.state_dict(), actual[0].state_dict()], file)
    assert torch.cuda.max_memory_allocated() - before <= BUDGET
    assert_same(torch.load(io.BytesIO(file.getvalue()))[0]["1.up.weight"], plain[1].up.weight.detach())
    for net, (optimizer, results) in ((model, actual), (plain, expected)):
        torch.manual_seed(2), results.append(clipped_step(net, optimizer, 0))
    assert all(map(memkit.is_lazy, model.parameters()))
    assert_same_training(model, actual, plain, expected)


@pytest.mark.parametrize("budget", [LOGITS // 2, LOGITS * 5 // 4])
def test_logits_in_pieces(budget):
    def gradients(budget):
        torch.manual_seed(0)
        model = LanguageModel(LOSSES["shifted"], bias=True).cuda()
        plan = budget and memkit.auto_checkpoint(model, "min" if budget < LOGITS else budget)
        model()[0].backward()
        assert not budget or "Logits: " in str(plan)
        return torch.cat(
            [weight.grad.flatten() for weight in model.head.parameters()] + [model.body[0].weight.grad.flatten()]
        )

    assert_same(gradients(budget), gradients(None))


@emulator_only
def test_a_model_whose_state_is_eight_times_the_device():
    run_python(
        """
        import pytest

        def train(prepare, device="cuda"):
            torch.manual_seed(0)
            model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(64)))
            prepare(model)
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            for _ in range(2):
                loss = model(torch.ones(2, 1024, device=device)).sum()
                loss.backward()
                optimizer.step(), optimizer.zero_grad()
            return loss.item()

        expected = train(lambda model: None, "cpu")  # The emulator's kernels are the CPU's.
        assert train(lambda model: memkit.fit(model, "40MiB", device="cuda")) == expected
        with pytest.raises(torch.OutOfMemoryError):
            train(torch.nn.Module.cuda)
        """,
        CUDA_EMULATOR_DEVICE_MB="128",
        CUBLAS_WORKSPACE_CONFIG=":16:8",
    )


@emulator_only
def test_a_budget_that_names_no_size_is_that_of_the_device_which_the_model_moves_to():
    run_python(
        """
        import gc

        def train(prepare, device):
            gc.collect(), torch.cuda.empty_cache(), torch.manual_seed(0)
            prepare(model := torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(12))))
            optimizer = torch.optim.AdamW(model.to(device).parameters(), fused=True)
            for _ in range(2):
                (loss := model(torch.ones(2, 1024, device=device)).sum()).backward()
                optimizer.step(), optimizer.zero_grad()
            return loss.item()

        for budget in (None, "min"):
            assert train(lambda model: memkit.fit(model, budget), "cuda") == train(lambda model: None, "cpu")
        """,
        CUDA_EMULATOR_DEVICE_MB="128",
        CUBLAS_WORKSPACE_CONFIG=":16:8",
    )


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_childs_write_to_pinned_memory_stays_its_own():
    tensor = memkit.pin(torch.zeros(MiB))
    array = tensor.numpy()
    if (child := os.fork()) == 0:
        array[:] = 1
        os._exit(int(array.sum() != MiB))
    assert os.waitpid(child, 0)[1] == 0 and not tensor.any()


class WithClassToken(nn.Module):
    """The token's gradient has other strides than the token, but only in dimensions of size 1."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(512, 512) for _ in range(32)))
        self.token = nn.Parameter(torch.zeros(1, 1, 512))

    def forward(self, x):
        return self.layers(torch.cat([self.token.expand(len(x), -1, -1), x], 1))


def test_strides_of_dimensions_of_size_one_do_not_make_adamw_take_all_its_state():
    def train(budget):
        torch.manual_seed(0)
        model, x = WithClassToken(), torch.ones(1, 3, 512).cuda()
        memkit.fit(model, budget, device="cuda") if budget else model.cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            model(x).sum().backward()
            assert model.token.grad.stride() != model.token.stride()
            optimizer.step(), optimizer.zero_grad()
        return model

    expected, budget = train(None), 48 * MiB
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    model = train(budget)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= budget + 64 * 1024
    assert_same_module(model, expected)


def test_pinned_state_keeps_no_descriptors():
    train(fitted()[0])  # Whatever the driver opens once.
    before, slabs = len(os.listdir("/proc/self/fd")), memkit.pinned.stats()["allocations.current"]
    tensors = [memkit.empty(size * MiB, dtype=torch.uint8, pin_memory=True) for size in range(40, 48)]
    assert memkit.pinned.stats()["allocations.current"] >= slabs + len(tensors)
    assert len(os.listdir("/proc/self/fd")) <= before


@emulator_only
@pytest.mark.parametrize("lack", ["CUDA_EMULATOR_NO_VIRTUAL_MEMORY", "CUDA_EMULATOR_OWN_HOST_ADDRESSES"])
def test_training_and_saving_on_a_driver_that_can_do_less(lack):
    script = """
        from tests.cuda.test_fit import test_saving_takes_no_device_memory

        test_saving_takes_no_device_memory()
    """
    run_python(script, **{lack: "1"})


def test_one_failed_write_does_not_spoil_later_copies():
    run_python("""
        import io, pytest, resource
        from tests.cuda.test_fit import *

        memkit.pinned.set_limit("3MiB")
        model, plain = fitted()[0], network("cuda")
        ours, theirs = train(model, steps=1), train(plain, steps=1)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        with pytest.raises(RuntimeError, match="cannot write a temporary file"):
            for _ in range(3):
                model.eval()(batch(64).cuda()).sum().backward()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        model.zero_grad()
        torch.save(model.state_dict(), io.BytesIO())
        assert_same_training(model, ours, plain, theirs)
    """)
