"""The budget holds whatever code asks for memory."""

import functools
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_memkit as memkit
from tests.pool.support import BUDGET, WEIGHT, WIDTH, compare, fitted, network, rows, train, within
from tests.support import MiB, assert_same, run_python
from torch_memkit._native import _C

pytestmark = pytest.mark.filterwarnings("error:fit")


def gradients(model):
    return [weight.grad for weight in model.parameters()]


def test_many_forward_passes_before_one_backward_pass():
    def program(model):
        sum(model(rows() + index).square().mean() for index in range(6)).backward()
        return gradients(model)

    compare(program, outside=7 * rows().nbytes)


def test_a_loss_outside_the_model_that_saves_more_than_the_budget():
    def program(model):
        x = model(rows())
        for _ in range(100):
            x = x.sin()
        (x.mean() + sum(weight.square().sum() for weight in model.parameters())).backward()
        return gradients(model)

    compare(program)


def test_a_cache_that_grows_without_gradients():
    class Remembering(nn.Sequential):
        def forward(self, x, cache):
            for index, layer in enumerate(self):
                cache[index] = torch.cat([cache.get(index, torch.zeros(0, WIDTH)), x := layer(x)])
                x = x + cache[index].mean(0)
            return x

    def program(model):
        cache, x = {}, rows()
        with torch.no_grad():
            for _ in range(8):
                x = model(x, cache)
        assert sum(tensor.nbytes for tensor in cache.values()) == 4 * BUDGET
        return [x, *cache.values()]

    compare(program, build=lambda: Remembering(*network()))


def test_what_the_forward_pass_itself_holds_is_no_floor():
    class Skipping(nn.Sequential):
        def forward(self, x):
            skips = [x := layer(x) for layer in self]
            return functools.reduce(torch.mul, skips)

    def program(model):
        model(rows(128)).sum().backward()
        return gradients(model)

    compare(program, build=lambda: Skipping(*network()), outside=rows(128).nbytes)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_models_own_checkpointing_may_stay_on(reentrant):
    def build():
        for layer in (model := network()):
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=reentrant)
        return model

    def program(model):
        model(rows(128).requires_grad_()).square().mean().backward()
        return gradients(model)

    compare(program, build, outside=rows(128).nbytes)


def test_autocasts_cached_casts_do_not_push_out_what_a_plan_keeps():
    """The casts exceed the budget, and the results of nearly all the layers fit it."""
    model = torch.nn.Sequential(*(part for _ in range(24) for part in (torch.nn.Linear(256, 256), torch.nn.GELU())))
    plan = memkit.fit(model, "2560KiB")
    for _ in range(3):
        with torch.autocast("cpu"):
            loss = model(torch.ones(128, 256)).sum()
        loss.backward()
    assert plan.extra_flops < 6 * (2 * 128 * 256 * 256)


def test_autocasts_cached_casts_do_not_raise_the_smallest_budget():
    def smallest(is_cached):
        plan = memkit.fit(model := network(64), "min")
        with torch.autocast("cpu", cache_enabled=is_cached):
            loss = model(rows(4)).float().sum()
        loss.backward()
        return plan.predicted_peak

    assert smallest(True) <= 1.25 * smallest(False) < 8 * WEIGHT


def test_assigning_to_data_keeps_the_budget_and_adds_no_hooks():
    def program(model):
        for _ in range(3):
            model(rows()).square().mean().backward()
            for weight in model.parameters():
                weight.data, weight.grad = weight.data - 0.1 * weight.grad, None
        assert all(len(weight._post_accumulate_grad_hooks or ()) <= 1 for weight in model.parameters())
        return list(model.parameters())

    compare(program)


def test_a_result_of_two_models_belongs_to_the_first_operands_or_to_the_model_that_is_called():
    tight, ample = fitted(), fitted(64 * MiB)
    with torch.no_grad():
        a, b = tight(rows(128)), ample(rows(128))
        with within(BUDGET):
            products = [a * b for _ in range(32)]
        with memkit.track() as record:
            products += [b * a for _ in range(32)]
            products += [ample(a) for _ in range(32)]
    assert record.peak_bytes >= 64 * a.nbytes


def test_operators_of_several_threads_run_at_the_same_time():
    both_inside, model = threading.Barrier(2, timeout=20), fitted()
    model[0][0].weight.data.sum()

    def run():
        model[0][0].bias.detach().clone()[:1].apply_(lambda value: both_inside.wait())

    (thread := threading.Thread(target=run)).start()
    run(), thread.join()
    assert not both_inside.broken


def test_threads_that_read_the_generators_state_do_not_deadlock():
    """Torch allocates that state while it holds the GIL and the generator's lock, as checkpointing makes it do."""
    run_python("""
        import faulthandler, threading

        faulthandler.dump_traceback_later(100, exit=True)

        def work():
            for _ in range(300):
                kept = [torch.ones(1 << 14) * 2 for _ in range(6)]
                for _ in range(20):
                    torch.get_rng_state()

        with memkit.budget("512KiB", device="cpu"), memkit.track():
            threads = [threading.Thread(target=work) for _ in range(3)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
    """)


def test_a_refusal_names_the_operator_and_loses_nothing():
    model, plain = fitted(WEIGHT), network()
    with pytest.raises(torch.OutOfMemoryError, match=r"aten::\w+ needs \d+\.\d KiB at once"):
        model(rows())
    memkit.fit(model, BUDGET)
    assert_same(model(rows()), plain(rows()))


@pytest.mark.parametrize("disturb", ["remove", "cast", "materialize"])
def test_state_that_has_left_the_pool_can_join_it_again(disturb):
    plan = memkit.fit(model := network(), BUDGET)
    optimizer = train(model, torch.optim.Adam(model.parameters()))
    model(rows()).sum().backward()
    if disturb == "remove":
        plan.remove(), memkit.fit(model, BUDGET)
    elif disturb == "cast":
        model.double().float()
    else:
        memkit.materialize(model)
    train(model, optimizer)
    with within(BUDGET):
        train(model, optimizer)
    assert _C.resident_bytes(list(model.parameters())) <= BUDGET and all(map(_C.is_state, model.parameters()))


def test_the_audit_finds_memory_that_the_account_has_lost_track_of():
    plan = memkit.fit(model := network(1), BUDGET)
    kept = []

    def plant_a_bug(module, args):
        # Two results over one storage are no cells. Handing that storage over obliges the caller to let go of it.
        kept.append(torch.ops.memkit_tests.twice(args[0])[0])
        plan._driver.account.take_state(kept, [99])

    with torch.library._scoped_library("memkit_tests", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> (Tensor, Tensor)")
        library.impl("twice", lambda x: (result := x * 2, result), "CPU")
        with torch.no_grad():
            model(rows())
            model[0].register_forward_pre_hook(plant_a_bug)
            with pytest.raises(RuntimeError, match=r"the pool counts \d+ bytes, and the allocator has given it"):
                model(rows())
