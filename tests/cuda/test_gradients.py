"""What only a GPU could get wrong: kernels that do not repeat, sums that depend on an address, and unseen writes."""

import threading

import pytest
import torch
from torch import nn

import torch_memkit as memkit
from tests.checkpoint.heads import LOGITS, LOSSES, LanguageModel
from tests.checkpoint.logit_programs import assert_program_on_logits
from tests.checkpoint.support import Lambda, batch, blocks, fresh
from tests.support import assert_same


def gradients_of(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


class Sparse(nn.Module):
    """In bfloat16, many of its scores are equal."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.chosen = nn.Linear(32, 2048), nn.Linear(2048, 32), None

    def forward(self, x):
        scores = self.up(x).tanh()
        scores.register_hook(self.check)
        values, places = scores.topk(256)
        self.chosen = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, places, True).cpu()
        return x + self.down(torch.zeros_like(scores).scatter(-1, places, values))

    def check(self, gradient):
        assert not gradient.cpu()[~self.chosen].any()


def test_the_gradient_of_topk_goes_to_the_places_that_the_forward_pass_chose():
    model = fresh(lambda: nn.Sequential(*(Sparse() for _ in range(6))).to("cuda", torch.bfloat16))
    plan = memkit.auto_checkpoint(model, "min")
    for _ in range(2):
        model(torch.randn(256, 32).to("cuda", torch.bfloat16)).float().square().mean().backward()
    assert plan.extra_flops > 0 and "× topk" not in str(plan).partition("Recomputed:")[2]


@pytest.mark.parametrize("budget", ["min", LOGITS * 5 // 4])
@pytest.mark.parametrize("loss", ["mean", "shifted", "unpadded", "preference", "scaled and capped"])
def test_rows_of_an_odd_vocabulary_keep_their_alignment_in_pieces(loss, budget):
    def gradients(budget):
        model = fresh(lambda: LanguageModel(LOSSES[loss], bias=True).cuda())
        plan = budget and memkit.auto_checkpoint(model, budget)
        model()[0].backward()
        assert not budget or "Logits: " in str(plan)
        return torch.cat([gradients_of(model.head), gradients_of(model.body)])

    assert_same(gradients(budget), gradients(None))


def alias_of(tensor):
    """A storage of its own over the same bytes, as another library would have."""
    return torch.from_dlpack(tensor.detach())


def right_or_refused(build, step):
    def gradients(prepare):
        prepare(model := fresh(build).cuda())
        for _ in range(2):
            step(model)
        return gradients_of(model)

    expected = gradients(lambda model: None)
    try:
        actual = gradients(lambda model: memkit.auto_checkpoint(model, "min"))
    except RuntimeError as error:
        assert "has been modified" in str(error)
    else:
        assert_same(actual, expected)


def test_a_write_to_a_weight_through_an_address_from_before_the_pass():
    def step(model):
        alias = alias_of(model[1].up.bias)
        loss = model(batch().cuda()).square().mean()
        alias += 1
        loss.backward()

    right_or_refused(lambda: blocks(count=4), step)


@pytest.mark.parametrize("rows", [64, 1024])
def test_a_write_to_an_input_through_an_address_from_before_the_pass(rows):
    def step(model):
        alias = alias_of(x := batch(rows).cuda())
        loss = model(x).square().mean()
        alias.fill_(1)
        loss.backward()

    right_or_refused(lambda: nn.Sequential(Lambda(lambda x: x * 2), *blocks(count=4)), step)


def test_a_write_to_an_activation_through_its_address():
    def write_what_is_saved(x):
        y = x * 2
        z = y.sin()
        alias_of(y)[0] = 0
        return z + y

    def step(model):
        model(batch().cuda()).square().mean().backward()

    right_or_refused(lambda: blocks(lambda: Lambda(write_what_is_saved), 4), step)


@pytest.mark.filterwarnings("ignore:auto_checkpoint measured a peak")
def test_threads_that_share_the_generator_each_recompute_their_own_dropout():
    def passes():
        for _ in range(5):
            x = torch.ones(64, 64, device="cuda", requires_grad=True)
            (output := model(x)).sum().backward()
            agree.append(torch.equal(x.grad != 0, output != 0))

    model, agree = nn.Sequential(*(Lambda(lambda x: nn.functional.dropout(x, 0.1).abs()) for _ in range(12))), []
    plan = memkit.auto_checkpoint(model, "min")
    threads = [threading.Thread(target=passes) for _ in range(2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert agree == [True] * 10 and "native_dropout" in str(plan).partition("Recomputed:")[2]


@pytest.mark.parametrize("seed", range(6))
def test_any_program_on_the_logits_has_the_same_bits(seed):
    assert_program_on_logits(seed, [LOGITS // 2, LOGITS * 5 // 4][seed % 2], "cuda")
