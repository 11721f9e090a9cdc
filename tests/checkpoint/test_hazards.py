"""Programs on which running things again, or dropping them, could change a result."""

import functools
import gc

import numpy
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import torch_memkit as memkit
from benchmarks.measure import profiled_peak
from tests.checkpoint.support import (
    BATCH,
    Block,
    Lambda,
    backward_of,
    batch,
    blocks,
    compare,
    fresh,
    smallest_budget,
    usual_step,
)
from tests.support import MiB, assert_same


class PrivateDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(3)
        self.register_buffer("state", self.generator.get_state())

    def forward(self, x):
        mask = torch.empty_like(x).bernoulli_(0.9, generator=self.generator)
        self.state = self.generator.get_state()
        return x * mask


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.ones(()))

    def forward(self, x):
        return x / self.calls.add_(1).clone()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class ForeignKernel(torch.autograd.Function):
    """Fills its result where the dispatcher cannot see."""

    @staticmethod
    def forward(ctx, x):
        result = torch.zeros_like(x)
        numpy.tanh(x.detach().numpy(), out=result.numpy())
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0] ** 2)


def write_through_a_view(x):
    y = x * 2
    y[:, :100] *= x[:, 100:200]
    y[3].zero_()
    return y.tanh()


def write_through_data(x):
    y = x + 1
    y.data.clamp_(max=1.2)
    return y * y


def write_through_numpy(x):
    mask = torch.ones(x.shape[1])
    mask.numpy()[::2] = 0
    return (x * mask).sin()


def depend_on_the_data(x):
    return x * 2 if x.mean().item() > 0.08 else x.sigmoid()


def select_by_value(x):
    rows = (x[:, 0] > 0).nonzero().squeeze(1)
    return x.index_add(0, rows, x[rows].tanh())


def scale_without_gradient(x):
    with torch.no_grad():
        scale = x.abs().amax(1, keepdim=True)
    return x / scale


def reseed(x):
    with torch.random.fork_rng([]):
        torch.manual_seed(5)
        noise = torch.randn_like(x)
    return x * noise


MIDDLES = {
    "dropout": lambda: nn.Dropout(0.3),
    "dropout in place": lambda: nn.Dropout(0.3, inplace=True),
    "private generator": PrivateDropout,
    "randomized activation": nn.RReLU,
    "batch norm": lambda: nn.BatchNorm1d(256),
    "cumulative batch norm": lambda: nn.BatchNorm1d(256, momentum=None),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(256, 256)),
    "a counter": Counting,
    "relu in place": lambda: nn.ReLU(inplace=True),
    "custom function": lambda: Lambda(Cube.apply),
    "complex numbers": lambda: Lambda(lambda x: torch.fft.irfft(torch.fft.rfft(x).conj() * 1j)),
    "prod": lambda: Lambda(lambda x: x * (1 + x / 99).prod(1, keepdim=True)),
    **{
        function.__name__.replace("_", " "): functools.partial(Lambda, function)
        for function in (
            write_through_a_view,
            write_through_data,
            write_through_numpy,
            depend_on_the_data,
            select_by_value,
            scale_without_gradient,
            reseed,
        )
    },
}


@pytest.mark.parametrize("name", MIDDLES)
def test_gradients_buffers_and_generators_equal_plain_training(name):
    steps = compare(lambda: blocks(MIDDLES[name]), share=0.6, predicts=name != "custom function")
    assert steps[-1].extra_flops > 0


def test_what_a_foreign_kernel_wrote_is_not_made_again_without_it():
    compare(lambda: blocks(lambda: Lambda(ForeignKernel.apply)), share=0.9, predicts=False)


def test_a_cache_is_appended_to_once():
    class Caching(Block):
        def forward(self, x):
            self.cache.append(super().forward(x)[-1:].detach().clone())
            return super().forward(x) + torch.cat(self.cache).mean(0)

    def build():
        model = nn.Sequential(*(Caching() for _ in range(6)))
        for layer in model:
            layer.cache = []
        return model

    compare(build)
    model = fresh(build)
    memkit.auto_checkpoint(model, 3 * MiB, BATCH)
    usual_step(model, 0)
    assert [len(layer.cache) for layer in model] == [1] * 6


def test_adapters_behind_frozen_embeddings_get_their_gradients():
    def build():
        model = nn.Sequential(nn.Embedding(50, 64), blocks(lambda: nn.Linear(256, 256)))
        for name, weight in model.named_parameters():
            weight.requires_grad_("middle" in name)
        return model

    tokens = torch.arange(256) % 50
    seen = compare(build, lambda model, _: backward_of(model(tokens).square().mean()))[0].seen
    assert seen["1.0.middle.weight.grad"].any()


@pytest.mark.parametrize("create_graph", [False, True])
def test_autograd_grad_inside_the_forward_pass(create_graph):
    def force(x):
        (gradient,) = torch.autograd.grad(x.sin().square().sum(), x, create_graph=create_graph)
        return x + gradient

    compare(lambda: nn.Sequential(blocks(count=4), Block(middle=Lambda(force)), blocks(count=4)))


def test_a_second_backward_pass_through_a_retained_graph():
    def step(model, _):
        output = model(BATCH)
        output.sum().backward(retain_graph=True)
        return backward_of(output.square().mean())

    compare(blocks, step)


def test_a_second_backward_pass_through_a_freed_graph_is_autograds_error():
    model = fresh(blocks)
    memkit.auto_checkpoint(model, 3 * MiB)
    loss = model(BATCH).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


def test_a_gradient_penalty_differentiates_the_backward_pass():
    def step(model, _):
        x = BATCH.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(model(x).square().mean(), x, create_graph=True)
        return backward_of(gradient.square().sum())

    assert_equal_gradients(step)


def test_two_forward_passes_before_one_backward_pass_are_right_and_warn_that_they_go_over():
    with pytest.warns(UserWarning, match="over the budget.*another forward pass"):
        assert_equal_gradients(
            lambda model, _: backward_of((model(BATCH) * model(batch(seed=1))).mean()), MIDDLES["spectral norm"]
        )


def test_a_backward_pass_for_only_some_weights():
    assert_equal_gradients(lambda model, _: model(BATCH).sum().backward(inputs=list(model[4].parameters())))


def assert_equal_gradients(step, middle=lambda: None):
    """For programs that are more than one pass, and so have no one budget."""
    gradients = []
    for budget in (None, 3 * MiB):
        model = fresh(lambda: blocks(middle))
        if budget:
            memkit.auto_checkpoint(model, budget)
        for index in range(3):
            step(model, index)
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
    assert gradients[0].any()
    assert_same(*gradients)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_model_may_use_torchs_checkpoint_itself(reentrant):
    def build():
        model = blocks()
        for block in model[1::2]:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=reentrant)
        return model

    compare(build, share=1.0, predicts=False)


def test_a_loss_that_a_layer_keeps_as_an_attribute():
    class Penalized(nn.Module):
        def forward(self, x):
            self.penalty = x.tanh().square().mean()
            return x

    def step(model, _):
        return backward_of(model(BATCH).mean() + sum(block.middle.penalty for block in model))

    compare(lambda: blocks(Penalized), step, share=0.6, predicts=False)


@pytest.mark.parametrize("victim", ["activation", "weight", "input"])
def test_a_change_in_place_before_backward_is_an_error(victim):
    model, x = fresh(lambda: nn.Sequential(nn.Linear(64, 64), *blocks(), nn.Tanh())), batch()
    memkit.auto_checkpoint(model, 2 * MiB, x)
    output = model(x)
    loss = output.sum()
    with torch.no_grad():
        {"activation": output, "weight": model[2].up.weight, "input": x}[victim].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("with_backward", [True, False])
def test_fifty_steps_without_the_garbage_collector_stay_flat(with_backward):
    model = fresh(lambda: blocks(count=4))
    memkit.auto_checkpoint(model, 2 * MiB)

    def steps():
        for index in range(50):
            usual_step(model, index) if with_backward else model(BATCH)

    gc.disable()
    try:
        assert profiled_peak(steps) <= 2 * MiB
    finally:
        gc.enable()


def test_an_exception_in_the_forward_pass_leaves_nothing_behind():
    def build():
        return nn.Sequential(blocks(), Lambda(lambda x: x.view(256, 64)))

    def step(model, index):
        with pytest.raises(RuntimeError, match="shape"):
            model(BATCH[:200])
        return usual_step(model, index)

    compare(build, step)


@pytest.mark.slow
def test_compiled_layers_inside_the_model():
    def build():
        model = blocks()
        for block in model[::2]:
            block.compile(backend="aot_eager")
        return model

    usual_step(fresh(build), 0)
    compare(build, share=0.8, predicts=False)


def test_negated_views_keep_their_sign():
    compare(lambda: blocks(lambda: Lambda(lambda x: torch.complex(x, x.sin()).conj().imag.exp())))


@pytest.mark.parametrize("threads", [1, 2])
def test_writes_to_repeated_indices_are_recomputed_only_on_one_thread(threads):
    def build():
        return blocks(lambda: Lambda(lambda x: x.index_put((torch.arange(256) // 2,), x, accumulate=True)))

    torch.set_num_threads(threads)
    plan = memkit.auto_checkpoint(fresh(build), smallest_budget(build), BATCH)
    assert ("index_put" in str(plan).partition("Recomputed:")[2]) == (threads == 1)


def test_flushing_denormals_is_as_in_the_forward_pass():
    def step(model, _):
        torch.set_flush_denormal(True)
        try:
            loss = model(BATCH).square().mean()
        finally:
            torch.set_flush_denormal(False)
        return backward_of(loss)

    compare(lambda: blocks(lambda: Lambda(lambda x: (x * 1e-38 * 1e38).sin())), step)
