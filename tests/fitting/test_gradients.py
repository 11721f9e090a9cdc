"""Under `fit`, gradients are plain torch's, and what plain torch refuses is refused."""

import threading

import pytest
import torch
from torch import nn

import torch_memkit as memkit
from tests.fitting.support import BUDGET, batch, loss_of, network
from tests.support import assert_same


@pytest.mark.filterwarnings("ignore:fit measured a peak")
@pytest.mark.parametrize("budget", ["1GiB", "1MiB"])
def test_threads_that_share_a_model_lose_no_gradient(budget):
    def backward():
        model(x).square().mean().backward()

    torch.manual_seed(0)
    model, x = nn.Sequential(*(nn.Linear(128, 128) for _ in range(16))), batch(32)
    memkit.fit(model, budget)
    backward()
    expected = [2 * weight.grad for weight in model.parameters()]
    for _ in range(25):
        model.zero_grad()
        threads = [threading.Thread(target=backward) for _ in range(2)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        for weight, twice in zip(model.parameters(), expected, strict=True):
            assert_same(weight.grad, twice)


def average_in_place(weights):
    torch._foreach_lerp_(weights, [weight.grad for weight in weights], 0.5)


WRITES = {
    "AdamW, foreach": lambda weights: torch.optim.AdamW(weights, foreach=True).step(),
    "AdamW, one by one": lambda weights: torch.optim.AdamW(weights, foreach=False).step(),
    "AdamW, fused": lambda weights: torch.optim.AdamW(weights, fused=True).step(),
    "SGD, foreach": lambda weights: torch.optim.SGD(weights, momentum=0.9, foreach=True).step(),
    "by hand": torch.no_grad()(average_in_place),
}


@pytest.mark.filterwarnings("ignore:fit measured a peak")
@pytest.mark.parametrize("name", WRITES)
def test_a_step_between_the_passes_is_refused_whenever_plain_torch_refuses_it(name):
    def outcome(prepare):
        prepare(model := network())
        weights = list(model.parameters())
        loss_of(model).backward()
        loss, before = loss_of(model), [weight._version for weight in weights]
        WRITES[name](weights)
        bumps = [weight._version - version for weight, version in zip(weights, before, strict=True)]
        try:
            loss.backward()
        except RuntimeError as error:
            return bumps, "modified" in str(error)
        return bumps, torch.cat([weight.grad.flatten() for weight in weights]).tolist()

    assert outcome(lambda model: memkit.fit(model, BUDGET)) == outcome(lambda model: None)


@pytest.mark.filterwarnings("ignore:fit")
@pytest.mark.parametrize("budget", ["1GiB", "min"])
def test_functional_call_with_computed_weights(budget):
    def gradients(prepare):
        prepare(model := network())
        for _ in range(2):
            weights = dict(model.named_parameters())
            inner = torch.autograd.grad(loss_of(model), list(weights.values()))
            fast = {name: weight - 0.1 * step for (name, weight), step in zip(weights.items(), inner, strict=True)}
            torch.func.functional_call(model, fast, batch(64, 1)).square().mean().backward()
            loss_of(model).backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    assert_same(gradients(lambda model: memkit.fit(model, budget)), gradients(lambda model: None))


@pytest.mark.parametrize("tool", [memkit.fit, memkit.auto_checkpoint])
def test_a_replica_for_data_parallel_gets_a_warning(tool):
    tool(model := network(), "1GiB")
    with pytest.warns(UserWarning, match="holds no budget under nn.DataParallel"):
        model._replicate_for_data_parallel()
