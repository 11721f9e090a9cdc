"""Logits that are never held whole, or only once."""

import functools

import pytest
import torch
from torch import nn

import torch_memkit as memkit
from tests.checkpoint.heads import LOGITS, LOSSES, SHAPE, WIDTH, LanguageModel
from tests.checkpoint.logit_programs import assert_program_on_logits
from tests.checkpoint.support import assert_same_history, backward_of, compare, fresh, smallest_budget, train
from tests.support import assert_same, run_python

pytestmark = pytest.mark.filterwarnings("error:auto_checkpoint")
BUDGETS = {"in pieces": LOGITS // 2, "whole, once": LOGITS * 5 // 4}


def step(model, _):
    return backward_of(model()[0])


def check(way, step=step, **options):
    compare(functools.partial(LanguageModel, **options), step, budget=BUDGETS[way], steps=2, predicts=False)


@pytest.mark.parametrize("way", BUDGETS)
@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_fits_with_the_same_bits(loss, way):
    check(way, loss=LOSSES[loss])


@pytest.mark.parametrize("way", BUDGETS)
@pytest.mark.parametrize("option", ["bias", "tied", "frozen"])
def test_each_head_fits_with_the_same_bits(option, way):
    check(way, **{option: True})


@pytest.mark.parametrize("way", BUDGETS)
def test_under_autocast(way):
    """The first pass may have a kernel's workspace for the whole product, in the trial of its blocks."""

    def narrow_step(model, _):
        return backward_of(torch.autocast("cpu")(model)()[0])

    build = functools.partial(LanguageModel, bias=True)
    model = fresh(build)
    actual = train(model, narrow_step, 2, memkit.auto_checkpoint(model, BUDGETS[way]))
    assert_same_history(actual, train(fresh(build), narrow_step, 2))
    assert actual[1].peak <= BUDGETS[way]


@pytest.mark.parametrize("way", BUDGETS)
def test_a_loss_outside_the_model_gains_too(way):
    check(way, lambda model, _: backward_of(LOSSES["shifted"](model(with_loss=False))))


@pytest.mark.parametrize("way", BUDGETS)
def test_logits_that_are_held_cost_nothing_and_keep_their_values_through_a_step(way):
    def held(budget):
        model = fresh(LanguageModel)
        plan = budget and memkit.auto_checkpoint(model, budget)
        loss, logits = model()
        loss.backward(retain_graph=True), loss.backward()
        torch.optim.SGD(model.parameters(), 1).step()
        assert not budget or (memkit.is_lazy(logits) and f"Logits: {way}" in str(plan))
        return logits.argmax(-1), logits[0, -1].clone(), logits.sort().values, logits, model.head.weight

    for ours, theirs in zip(held(BUDGETS[way]), held(None), strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("width", [2048, 12288])
def test_every_budget_above_the_smallest_works_beside_a_large_body(width):
    """Logits that fit when they are made, whole or in the plain way, may be in the way later."""

    def body():
        return nn.Sequential(nn.Linear(WIDTH, width), nn.GELU(), nn.Tanh(), nn.Linear(width, WIDTH))

    def holding_step(model, _):
        loss, _logits = model()
        return backward_of(loss)

    build = functools.partial(LanguageModel, body=body)
    smallest = smallest_budget(build, holding_step)
    for eighths in (0, 2, 4, 6, 7, 9):
        compare(build, holding_step, budget=smallest + LOGITS * eighths // 8, steps=2, predicts=False)


@pytest.mark.parametrize(("width", "layers"), [(1024, 1), (256, 16)])
def test_logits_are_not_left_whole_if_other_gradients_need_their_room(width, layers):
    class WithCritic(LanguageModel):
        def __init__(self):
            super().__init__()
            self.critic = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))

        def forward(self):
            return [super().forward()[0] + self.critic(torch.ones(4, width)).mean()]

    compare(WithCritic, step, budget=BUDGETS["whole, once"], predicts=False, set_to_none=True)


@pytest.mark.parametrize("way", BUDGETS)
@pytest.mark.parametrize("kept", [slice(-100, None), slice(3, 120)])
def test_a_frozen_head_on_a_slice_of_each_sequence(way, kept):
    """As with `logits_to_keep`. Torch then multiplies each sequence by itself."""

    class Scorer(LanguageModel):
        def forward(self):
            hidden = self.body(self.table(torch.arange(SHAPE[0] * SHAPE[1]).view(SHAPE)))
            scores = self.head(hidden[:, kept]).log_softmax(-1)
            return [scores.gather(2, torch.ones(*scores.shape[:2], 1, dtype=torch.long)).mean()]

    compare(functools.partial(Scorer, frozen=True), step, budget=BUDGETS[way], steps=2, predicts=False)


@pytest.mark.parametrize("way", BUDGETS)
@pytest.mark.parametrize("seed", range(12))
def test_any_program_on_the_logits_has_the_same_bits(seed, way):
    assert_program_on_logits(seed, BUDGETS[way])


def test_an_operator_with_no_method_takes_the_plain_path_and_says_so():
    def gradient(budget):
        model = fresh(functools.partial(LanguageModel, lambda logits: logits.mean()))
        if budget:
            memkit.auto_checkpoint(model, budget)
        backward_of(model(with_loss=False).cumsum(1).sin().mean())
        return model.head.weight.grad

    with pytest.warns(UserWarning, match="makes them whole"):
        assert_same(gradient(BUDGETS["in pieces"]), gradient(None))


def test_a_target_out_of_range_is_torchs_error():
    model = LanguageModel(lambda logits: torch.nn.functional.cross_entropy(logits[0], torch.full((128,), 9999)))
    memkit.auto_checkpoint(model, BUDGETS["in pieces"])
    with pytest.raises(IndexError, match="Target 9999 is out of bounds"):
        model()


def test_with_a_kernel_that_depends_on_its_shape_no_product_is_split():
    run_python("""
        import warnings
        from tests.checkpoint.heads import LOGITS, LanguageModel
        from tests.checkpoint.support import backward_of, compare, fresh, smallest_budget

        def mm(a, b, *, out=None):
            product = torch.bmm(a[None], b[None])[0] * (1 + len(a) * 2.0**-20)
            return product if out is None else out.copy_(product)

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            library = torch.library.Library("aten", "IMPL")
            library.impl("mm", mm, "CPU"), library.impl("mm.out", mm, "CPU")
        torch.set_num_threads(1)
        step = lambda model, _: backward_of(model()[0])
        smallest = smallest_budget(LanguageModel, step)
        assert smallest > LOGITS
        model = fresh(LanguageModel)
        plan = memkit.auto_checkpoint(model, "min")
        step(model, 0)
        assert "Logits: whole, once" in str(plan)
        compare(LanguageModel, step, budget=smallest, predicts=False)
    """)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_trial_notices_a_half_precision_kernel_that_only_adds_in_another_order(dtype):
    """As cuBLAS does when it splits the inner dimension for a small result. On ordinary numbers that seldom shows."""
    run_python(f"""
        import warnings
        from tests.checkpoint.heads import SHAPE, VOCABULARY, LanguageModel

        def mm(a, b, *, out=None):
            half = a.shape[1] // 2 if b.shape[1] == VOCABULARY and len(a) < SHAPE[0] * SHAPE[1] else 0
            parts = [torch.bmm(a[None, :, k].float(), b[None, k].float())[0] for k in (slice(half), slice(half, None))]
            product = sum(parts).to(a.dtype)
            return product if out is None else out.copy_(product)

        def way():
            plan = memkit.auto_checkpoint(model := LanguageModel().to(torch.{dtype}), "min")
            model()[0].backward()
            return str(plan)

        torch.set_num_threads(1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            library = torch.library.Library("aten", "IMPL")
            library.impl("mm", mm, "CPU"), library.impl("mm.out", mm, "CPU")
        assert "Logits: whole, once" in way()
        # Another setting may choose another kernel, so the split is tried again.
        VOCABULARY, torch.backends.cuda.matmul.allow_fp16_accumulation = None, True
        assert "Logits: in pieces" in way()
    """)


def test_a_result_keeps_its_values_if_computing_it_over_the_logits_fails_halfway():
    run_python("""
        import itertools, warnings, pytest
        from tests.checkpoint.heads import LOGITS, LOSSES, LanguageModel
        from tests.checkpoint.support import fresh
        from tests.support import assert_same

        def neg(x):
            if next(calls) == failing_call:
                raise MemoryError("planted")
            return x * -1

        def negated_logits(budget):
            kept = []
            model = fresh(lambda: LanguageModel(lambda logits: kept.append(-logits) or LOSSES["mean"](kept[0])))
            plan = budget and memkit.auto_checkpoint(model, budget)
            loss = model()[0]
            assert not budget or "whole, once" in str(plan)
            return kept[0]

        calls, failing_call = itertools.count(), None
        warnings.simplefilter("ignore")
        library = torch.library.Library("aten", "IMPL")
        library.impl("neg", neg, "CPU")
        expected, result = negated_logits(None), negated_logits(LOGITS * 5 // 4)
        calls, failing_call = itertools.count(), 3
        with pytest.raises(MemoryError, match="planted"):
            memkit.materialize(result)
        assert_same(result, expected)
    """)
