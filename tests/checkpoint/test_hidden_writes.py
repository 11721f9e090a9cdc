"""Writes that bump no version counter. Recomputing gives plain torch's result, or raises."""

import contextlib
import ctypes
import functools

import numpy
import pytest
import torch
from torch import nn

import torch_memkit as memkit
from tests.checkpoint.support import Lambda, batch, blocks, fresh
from tests.support import HAS_WRITE_HOOK, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:auto_checkpoint measured a peak")


def check(build, step, must_succeed):
    def gradients(model):
        for _ in range(2):
            step(model)
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    expected, model = gradients(fresh(build)), fresh(build)
    plan = memkit.auto_checkpoint(model, "min")
    with contextlib.nullcontext() if must_succeed else pytest.raises(RuntimeError, match="has been modified"):
        assert_same(gradients(model), expected)
    assert plan.extra_flops > 0


def by_address(tensor):
    return numpy.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))


def fused_step(model):
    for weight in model.parameters():
        weight.grad.fill_(1)
    torch.optim.Adam(model.parameters(), 0.01, fused=True).step()


def update_statistics(model):
    with torch.no_grad():
        model.train()(batch(seed=3) * 3)


BETWEEN = {
    "a bias through data": lambda model: model[2].up.bias.data.add_(0.5),
    "clamping, as a WGAN does": lambda model: [weight.data.clamp_(-0.05, 0.05) for weight in model.parameters()],
    "a fused optimizer": fused_step,
    "a new NumPy alias": lambda model: model[1].up.bias.detach().numpy().fill(1),
    "a raw address": lambda model: by_address(model[1].up.weight).fill(0.01),
    "the storage": lambda model: model[1].up.bias.untyped_storage().fill_(0),
    "a later forward pass": update_statistics,
}


@pytest.mark.parametrize("name", BETWEEN)
def test_a_write_between_the_passes(name):
    def step(model):
        loss = model.eval()(batch()).square().mean()
        BETWEEN[name](model)
        loss.backward()

    check(lambda: blocks(lambda: nn.BatchNorm1d(256), 4), step, HAS_WRITE_HOOK)


def test_a_fused_optimizer_between_two_backward_passes():
    def step(model):
        loss = model(batch()).square().mean()
        loss.backward(retain_graph=True)
        fused_step(model)
        loss.backward()

    check(functools.partial(blocks, count=4), step, HAS_WRITE_HOOK)


def test_new_data_for_a_weight_leaves_the_old_to_recomputing():
    def step(model):
        loss = model(batch()).square().mean()
        model[1].up.bias.data = torch.ones(256)
        loss.backward()

    check(functools.partial(blocks, count=4), step, True)


@pytest.mark.parametrize(("rows", "is_copied"), [(256, True), (512, False)])
def test_a_refilled_numpy_input(rows, is_copied):
    def step(model):
        array = batch(rows).numpy().copy()
        loss = model(torch.from_numpy(array)).square().mean()
        array[:] = 1
        loss.backward()

    check(lambda: nn.Sequential(Lambda(lambda x: x * 2), *blocks(count=4)), step, is_copied)


def test_an_address_from_before_the_pass_is_caught_by_the_digest():
    def step(model):
        alias = numpy.from_dlpack(model[1].up.bias.detach())
        loss = model(batch()).square().mean()
        alias += 1
        loss.backward()

    check(functools.partial(blocks, count=4), step, False)


SCRATCH = numpy.zeros(256, numpy.float32)


def reuse_scratch(x):
    SCRATCH[:] = int(torch.randint(99, ())) / 99
    return x + torch.from_numpy(SCRATCH)


def write_late_through_dlpack(x):
    y = x.detach() * 2
    alias = numpy.from_dlpack(y)
    z = x + y
    alias *= 3
    return z + y


def write_what_is_saved(x):
    y = x * 2
    z = y.sin()
    by_address(y)[:100] = 0
    return z + y


INSIDE = {
    "apply_": lambda x: x + (x.detach()[0] * 2).apply_(lambda value: value + 1),
    **{function.__name__: function for function in (reuse_scratch, write_late_through_dlpack, write_what_is_saved)},
}


@pytest.mark.parametrize("name", INSIDE)
def test_a_write_inside_the_forward_pass(name):
    def step(model):
        model(batch()).square().mean().backward()

    check(lambda: blocks(lambda: Lambda(INSIDE[name]), 4), step, HAS_WRITE_HOOK or name != "write_late_through_dlpack")


def test_a_write_to_an_output_that_autograd_saved():
    def step(model):
        output = model(batch())
        loss = output.sum()
        output.data.mul_(0.5)
        loss.backward()

    check(lambda: nn.Sequential(*blocks(count=4), nn.Tanh()), step, True)


def test_a_write_to_an_offloaded_weight():
    def step(model):
        if not memkit.is_lazy(model) and "forward" in vars(model):
            memkit.offload_weights(model, "min")
        loss = model(batch()).square().mean()
        for weight in model.parameters():
            weight.data.mul_(0.9)
        loss.backward()

    check(functools.partial(blocks, count=4), step, True)


def binarize_after_use(x):
    side = nn.functional.silu(x)
    x.data = x.data.sign()
    return x + side


def rebind_and_drop(x):
    y = x * 2
    z = y.sin()
    y.data = torch.ones_like(y)
    return z


def rebind_a_saved_result(x):
    y = x.tanh()  # Autograd keeps only the data of a node's own result.
    y.data = y.data.sign()
    return y


def rebind_to_a_view(x):
    y = x * 2
    z = y.sin()
    y.data = y.data[:1].expand_as(y)
    return z + y


def rebind_a_constant(x):
    scale = torch.full_like(x, 2)
    y = x * scale
    scale.data = scale.data * 3
    return y


def swap_twice(x):
    y = x * 2
    z, first = y.sin(), y.data
    y.data = first.neg()
    w = y.cos()
    y.data = first
    return z + w


REBINDINGS = [
    binarize_after_use,
    rebind_and_drop,
    rebind_a_saved_result,
    rebind_to_a_view,
    rebind_a_constant,
    swap_twice,
]


@pytest.mark.parametrize("budget", ["min", "1GiB"])
@pytest.mark.parametrize("tool", [memkit.auto_checkpoint, memkit.fit])
@pytest.mark.parametrize("function", REBINDINGS)
def test_a_saved_tensor_that_is_rebound_gives_plain_torchs_gradients(function, tool, budget):
    def gradients(prepare):
        prepare(model := fresh(lambda: blocks(lambda: Lambda(function), 4)))
        for _ in range(2):
            model(batch()).square().mean().backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    assert_same(gradients(lambda model: tool(model, budget)), gradients(lambda model: None))


def test_an_input_that_is_rebound_between_the_passes():
    def step(model):
        loss = model(x := batch()).square().mean()
        x.data = batch(seed=1)
        loss.backward()

    check(functools.partial(blocks, count=4), step, True)
