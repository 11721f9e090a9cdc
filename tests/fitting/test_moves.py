"""Which bytes move, and that none which was spared changes a result."""

import re

import pytest
import torch
from torch import nn

import torch_memkit as memkit
from tests.fitting.support import compare, train
from tests.support import assert_same, run_python

LAYERS, WEIGHT = 48, 4 * 256 * 256


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(LAYERS))).apply(keep_scale)


def keep_scale(module):
    if isinstance(module, nn.Linear):
        nn.init.normal_(module.weight, std=1 / 16)


def step(model, optimizer, index, inputs=None, between=lambda model, index: None, **options):
    inputs = torch.ones(2, 256).to(model[0].weight.device) if inputs is None else inputs
    model(inputs).square().mean().backward()
    between(model, index)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5, **options)
    optimizer.step(), optimizer.zero_grad()
    return norm


@pytest.mark.parametrize("foreach", [False, True])
def test_a_clipped_step_moves_at_most_nine_times_the_weights(foreach):
    plan = compare(step=lambda *args: step(*args, foreach=foreach), build=layers, budget=8 * WEIGHT, steps=4)
    assert 8 * LAYERS * WEIGHT < plan.moved_bytes <= 9 * LAYERS * WEIGHT


def scale_in_place(model, index):
    for weight in model.parameters():
        weight.grad.mul_(index + 2)


def write_through_an_array(model, index):
    for weight in model.parameters():
        weight.grad.detach().numpy()[0] = index


def write_a_view(model, index):
    for weight in model.parameters():
        weight.grad.data[3].fill_(index)


def accumulate(model, index):
    model(torch.full((2, 256), float(index))).sum().backward()


def ask_other_norms(model, index):
    for weight in model.parameters():
        norms = torch.linalg.vector_norm(weight.grad[: index + 1]), torch.linalg.vector_norm(weight.grad, 1)
        weight.data.mul_(1 + sum(norms) * 1e-9)


def use_one_thread_at_times(model, index):
    torch.set_num_threads(1 + index % 2)


@pytest.mark.parametrize(
    "between",
    [scale_in_place, write_through_an_array, write_a_view, accumulate, ask_other_norms, use_one_thread_at_times],
)
def test_a_norm_that_was_taken_ahead_is_never_stale(between):
    threads = torch.get_num_threads()

    def other_step(model, optimizer, index):
        try:
            return step(model, optimizer, index, between=between, foreach=False, norm_type=2 + (index == 3))
        finally:
            torch.set_num_threads(threads)

    compare(step=other_step, build=layers, budget=12 * WEIGHT, steps=4, holds=False)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stacks = nn.ParameterList(torch.randn(8, 64, 64, dtype=torch.bfloat16) / 8 for _ in range(12))

    def forward(self, rows, ends):
        for stack in self.stacks:
            rows = torch._grouped_mm(rows, stack.transpose(1, 2), offs=ends)
        return rows


@pytest.mark.parametrize("tool", [memkit.offload_weights, memkit.fit])
def test_only_routed_experts_are_read(tool):
    torch.manual_seed(0)
    plain, rows = Experts(), torch.randn(4, 64, dtype=torch.bfloat16)
    (model := Experts()).load_state_dict(plain.state_dict())
    tool(model, 4 * plain.stacks[0].nbytes)
    account = model._apply.around.__self__.account
    for ends in ([0, 3, 3, 3, 3, 3, 4, 4], [1, 1, 1, 1, 1, 1, 1, 4], [0, 0, 2, 2, 4, 4, 4, 4]):
        ends, before = torch.tensor(ends, dtype=torch.int32), account.fetched_bytes()
        with torch.no_grad():
            assert_same(model(rows, ends), plain(rows, ends))
        assert 0 < account.fetched_bytes() - before <= 12 * plain.stacks[0].nbytes // 4


def test_a_write_that_fails_behind_the_program_loses_nothing():
    """The file has its blocks already, so only the writes themselves meet the limit."""
    run_python("""
        import pytest, resource, torch, torch_memkit as memkit

        limits, size = resource.getrlimit(resource.RLIMIT_FSIZE), 1 << 19
        with memkit.budget("8MiB"):
            tensors = [torch.full((size,), float(index)) for index in range(16)]
            del tensors[:6]
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            with pytest.raises(RuntimeError, match="cannot write a temporary file"):
                for index in range(16, 32):
                    tensors.append(torch.full((size,), float(index)))
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            for _ in range(2):
                try:
                    found = [(tensor.min().item(), tensor.max().item()) for tensor in tensors]
                except RuntimeError:  # Another write had failed by then.
                    found = None
            assert found == [(index, index) for index in range(6, 6 + len(tensors))]
    """)


def test_a_dry_run_says_how_long_the_copies_take_on_its_card():
    seconds = []
    for card in ("T4", "RTX 4090"):
        with memkit.track(dry_run=True, gpu=card) as record:
            memkit.fit(model := layers(), "48MiB", device="cuda")
            train(model, step=step)
        found = re.search(rf"Copies take about ([\d.e-]+) s a step.* the {card}", record.summary())
        seconds.append(float(found[1]))
    assert seconds[0] > 1.5 * seconds[1] > 0
