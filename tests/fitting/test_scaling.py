"""Ten times the layers take about ten times the work. Calls are counted, since times would depend on the machine."""

import cProfile
import io

import pytest
import torch
from torch import nn

import torch_memkit as memkit


def calls_in(work):
    with cProfile.Profile() as profile:
        work()
    return sum(entry.callcount for entry in profile.getstats())


def chain(layers):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(layers)))
    return model, 2 * sum(weight.nbytes for weight in model.parameters())


def backward(model):
    model(torch.ones(8, 64)).sum().backward()


def the_call(layers):
    model, budget = chain(layers)
    return calls_in(lambda: memkit.fit(model, budget))


def the_first_pass(layers):
    model, budget = chain(layers)
    memkit.fit(model, budget)
    return calls_in(lambda: backward(model))


def an_optimizer_for_each_weight(layers):
    model, budget = chain(layers)
    memkit.fit(model, 100 * budget)
    optimizers = {weight: torch.optim.SGD([weight], momentum=0.9) for weight in model.parameters()}
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(lambda weight: optimizers[weight].step())
    return calls_in(lambda: backward(model))


@pytest.mark.parametrize("work", [the_call, the_first_pass, an_optimizer_for_each_weight])
def test_ten_times_the_layers(work):
    work(4)  # Imports.
    assert work(400) <= 15 * work(40)


def test_loading_an_optimizers_state_does_not_read_the_list_of_mappings_for_each_tensor():
    def bytes_read():
        with open("/proc/self/io") as file:
            return int(file.readline().split()[1])

    model, budget = chain(40)
    memkit.fit(model, 4 * budget)
    optimizer = torch.optim.Adam(model.parameters())
    backward(model), optimizer.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    state, before = torch.load(io.BytesIO(file.getvalue())), bytes_read()
    torch.optim.Adam(model.parameters()).load_state_dict(state)
    assert bytes_read() - before < len(file.getvalue())
