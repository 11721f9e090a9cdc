"""Tensors share memory exactly as in plain torch, and an address is only leased."""

import copy
import ctypes
import io

import numpy
import pytest
import torch
from torch import nn

import torch_memkit as memkit
from tests.pool.support import BUDGET, WEIGHT, WIDTH, compare, fitted, network, rows, train, within
from tests.support import assert_same, assert_same_module
from torch_memkit._native import _C

pytestmark = pytest.mark.filterwarnings("ignore:fit")  # Arrays cannot move, and it says so.

VIEWS = {
    "data": lambda tensor: tensor.data,
    "numpy": lambda tensor: tensor.detach().numpy(),
    "DLPack": lambda tensor: numpy.from_dlpack(tensor.detach()),
    "storage": lambda tensor: torch.empty(0).set_(tensor.detach().untyped_storage()).view(tensor.shape),
    "address": lambda tensor: numpy.ctypeslib.as_array(
        (ctypes.c_float * WIDTH * WIDTH).from_address(tensor.data_ptr())
    ),
}


@pytest.mark.parametrize("way", VIEWS)
@pytest.mark.parametrize("kind", ["weight", "gradient", "state"])
def test_an_alias_sees_training_and_training_sees_its_writes(kind, way):
    def program(model):
        optimizer, weight = train(model, torch.optim.Adam(model.parameters())), model[3][0].weight
        model(rows()).sum().backward()
        alias = VIEWS[way](
            {"weight": weight, "gradient": weight.grad, "state": optimizer.state[weight]["exp_avg"]}[kind]
        )
        for _ in range(2):
            alias[1] *= 0.5
            optimizer.step(), optimizer.zero_grad(set_to_none=False)
            model(rows()).sum().backward()
        return [torch.as_tensor(alias[:2]).clone(), *model.parameters()]

    compare(program)


@pytest.mark.parametrize("way", ["numpy", "DLPack", "storage"])
def test_the_bytes_can_leave_again_once_the_array_is_gone(way):
    weight = (model := fitted())[8][0].weight
    array = VIEWS[way](weight)
    model(rows())
    assert _C.resident_bytes([weight]) == WEIGHT
    del array
    model(rows())
    assert _C.resident_bytes([weight]) == 0


@pytest.mark.parametrize("change", ["cast", "assign", "drop the model"])
def test_arrays_outlive_the_weights_that_they_were_made_from(change):
    def program(model):
        train(model, torch.optim.SGD(model.parameters()))
        arrays = [tensor.numpy() for tensor in model.state_dict().values()]
        if change == "cast":
            model.double().float()
        for weight in model.parameters() if change == "assign" else ():
            weight.data = weight.data * 2
        while change == "drop the model" and len(model):
            del model[0]
        model(rows())
        return list(map(torch.from_numpy, arrays))

    compare(program, outside=sum(weight.nbytes for weight in network().parameters()))  # Arrays cannot move.


def test_an_alias_of_another_kind_of_tensor_keeps_its_bytes():
    def program(model):
        nested = torch.nested.as_nested_tensor(model(rows()).detach().view(4, 8, WIDTH))
        model(rows(128)).sum().backward()
        return (nested * 2).unbind()

    compare(program, outside=rows(128).nbytes)


def test_aliases_from_before_the_fit_are_not_cut():
    def program(prepare):
        model, array = network(), numpy.full((WIDTH, WIDTH), 0.01, numpy.float32)
        model[1][0].weight = nn.Parameter(torch.from_numpy(array))
        model(rows()).sum().backward()
        gradient = model[2][0].weight.grad.data
        prepare(model)
        for _ in range(2):
            array[0] += 0.01
            model(rows()).sum().backward()
            torch.optim.SGD(model.parameters()).step()
        return torch.from_numpy(array), gradient

    for ours, theirs in zip(program(lambda model: memkit.fit(model, BUDGET)), program(lambda _: None), strict=True):
        assert_same(ours, theirs)


def test_an_optimizers_state_dict_is_its_live_state_also_after_another_fit():
    def program(model):
        optimizer = train(model, torch.optim.Adam(model.parameters()))
        torch.save(kept := optimizer.state_dict(), io.BytesIO())
        kept["state"][0]["exp_avg"] = torch.zeros_like(kept["state"][0]["exp_avg"])
        if memkit.is_lazy(model):
            memkit.fit(model, BUDGET)
        train(model, optimizer)
        return [kept["state"][0]["exp_avg"], kept["state"][2]["exp_avg_sq"], *model.parameters()]

    compare(program)


def test_after_remove_outputs_and_state_dicts_are_plain_tensors():
    plan = memkit.fit(model := network(), BUDGET)
    kept, outputs = model.state_dict(), [model(rows(128)).detach() for _ in range(12)]
    plan.remove()
    assert not memkit.is_lazy([model, kept])
    assert_same(outputs[0] * 2, network()(rows(128)).detach() * 2)
    assert not memkit.is_lazy([outputs[0], outputs[1] * 2])


def test_a_deep_copy_is_a_plain_model():
    model = fitted()
    twin = copy.deepcopy(model)
    assert not memkit.is_lazy([twin, twin(rows())])
    assert_same_module(twin, network())
    with within(BUDGET):
        model(rows()).sum().backward()
    assert _C.resident_bytes(list(model.parameters())) <= BUDGET
