import copy
import functools

import pytest
import torch
from torch import nn, optim

from tests.checkpoint.support import Lambda
from tests.fitting.support import ADAMW, WIDTH, clipped_step, compare, loss_of
from tests.support import MiB, run_python

pytestmark = pytest.mark.filterwarnings("error:fit")

KINDS = ["Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]
OPTIMIZERS = {
    **{f"{kind}, foreach": functools.partial(getattr(optim, kind), foreach=True) for kind in KINDS},
    **{kind: functools.partial(getattr(optim, kind), foreach=False) for kind in ("Adafactor", "AdamW", "Rprop")},
    "Adam, fused": functools.partial(optim.Adam, fused=True, amsgrad=True, weight_decay=0.1),
    "SGD, fused": functools.partial(optim.SGD, fused=True, momentum=0.9),
    "SGD, nesterov": functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "Muon": lambda weights: optim.Muon([weight for weight in weights if weight.dim() == 2]),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_torchs_optimizers_keep_the_budget_and_the_bits(name):
    compare(OPTIMIZERS[name], steps=2)


class Coupled(optim.Optimizer):
    """Each update depends on all gradients and all momenta."""

    def __init__(self, weights):
        super().__init__(weights, {})

    @torch.no_grad()
    def step(self):
        weights = self.param_groups[0]["params"]
        for weight in weights:
            momentum = self.state[weight].get("momentum", torch.zeros_like(weight))
            self.state[weight]["momentum"] = 0.9 * momentum + weight.grad
        scale = sum(self.state[weight]["momentum"].abs().sum() for weight in weights)
        for weight in weights:
            weight.data -= self.state[weight]["momentum"].sign() / scale


def test_an_optimizer_that_couples_its_weights():
    compare(Coupled)


def test_an_optimizer_with_a_closure():
    def step(model, optimizer, index):
        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model, index)).backward()
            return loss

        return optimizer.step(closure).detach()

    with pytest.warns(UserWarning, match=r"fit goes over.*aten::\w+ needs"):
        compare(functools.partial(optim.LBFGS, max_iter=2), step, holds=False, steps=2)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}, {"foreach": False}])
def test_a_weight_whose_state_does_not_fit_is_updated_in_tiles(options, dtype, threads):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(64, 501), nn.Tanh(), nn.Linear(501, 503)).to(dtype)

    def step(model, optimizer, index):
        loss = model(torch.linspace(-1, index, 128, dtype=dtype).view(2, 64)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=index % 2)
        return loss.detach()

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        budget = 2_640_000 if dtype.itemsize == 4 else 1_800_000
        # The peak is held to the budget, which the weight, its gradient and its two moments would exceed if whole.
        assert 4 * build()[2].weight.nbytes > budget
        compare(functools.partial(optim.AdamW, **options), step, build, budget=budget)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("caches_casts", [True, False])
def test_accumulation_scaling_autocast_and_a_scheduler(caches_casts):
    def step(model, optimizer, index):
        if index == 0:
            step.scaler, step.schedule = torch.amp.GradScaler("cpu"), optim.lr_scheduler.StepLR(optimizer, 1)
        for part in range(2):
            with torch.autocast("cpu", cache_enabled=caches_casts):
                loss = loss_of(model, index + part)
            if part == 0:
                optimizer.zero_grad(set_to_none=index != 1)
            step.scaler.scale(loss).backward()
        step.scaler.unscale_(optimizer)
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        step.scaler.step(optimizer), step.scaler.update(), step.schedule.step()
        return loss.detach()

    compare(step=step)


def test_an_average_is_outside_the_budget_and_gradients_and_state_can_be_written():
    def step(model, optimizer, index):
        if index == 0:
            step.average = copy.deepcopy(model)
        loss_of(model, index).backward()
        weight = model[3].up.weight
        weight.grad[0] = 1
        optimizer.step()
        optimizer.state[weight]["exp_avg"][1].zero_()
        with torch.no_grad():
            torch._foreach_lerp_(list(step.average.parameters()), list(model.parameters()), 0.1)
        return torch.cat([step.average[3].up.weight.detach(), weight.grad])

    compare(step=step, holds=False)


def test_each_tensor_moves_once_for_the_optimizer():
    def build():
        torch.manual_seed(0)
        # One row, so that nothing is recomputed, which would fetch weights again.
        return nn.Sequential(Lambda(lambda x: x[:1]), *(nn.Linear(WIDTH, WIDTH) for _ in range(64)))

    weights = sum(weight.nbytes for weight in build().parameters())
    plan = compare(ADAMW, clipped_step, build, budget=weights // 4, holds=False, steps=5)
    # A weight comes in for the update and the forward pass together, goes out, and comes in for the backward pass. Its
    # gradient goes out, and comes in for the update. Both moments come in and go out.
    moves = 3 + 2 + 4
    assert (moves - 1) * weights < plan.moved_bytes <= moves * weights and plan.predicted_peak <= weights // 4


@pytest.mark.parametrize("foreach", [False, True])
def test_a_step_that_fits_moves_and_recomputes_nothing(foreach):
    plan = compare(functools.partial(optim.AdamW, foreach=foreach), budget=40 * MiB)
    assert (plan.moved_bytes, plan.extra_flops) == (0, 0)


def test_a_forked_child_catches_up_with_a_deferred_step_without_its_parents_threads():
    run_python("""
        import os, signal
        from tests.fitting.support import *

        torch.set_num_threads(2)
        train(plain := network(), steps=2)
        expected = [weight.detach().numpy().tobytes() for weight in plain.parameters()]
        memkit.fit(model := network(), BUDGET)
        optimizer, _ = train(model, steps=2)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit([weight.detach().numpy().tobytes() for weight in model.parameters()] != expected)
        assert os.waitpid(child, 0)[1] == 0
    """)
