"""Language models as people train them."""

import re

import peft
import pytest
import torch
import transformers

import torch_memkit as memkit
from benchmarks.measure import profiled_peak
from tests.checkpoint.support import backward_of, compare, fresh, train
from tests.support import MiB, assert_same, assert_same_module

pytestmark = pytest.mark.slow

TOKENS = torch.randint(300, (4, 96), generator=torch.Generator().manual_seed(0))


def gpt2(vocabulary=300):
    config = transformers.GPT2Config(n_embd=64, n_layer=4, n_head=4, vocab_size=vocabulary, n_positions=128)
    return transformers.GPT2LMHeadModel(config).train()


def with_lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(gpt2(), config)


def dropping_outputs(model, _):
    return backward_of(model(input_ids=TOKENS, labels=TOKENS).loss)


def holding_outputs(model, _):
    output = model(input_ids=TOKENS, labels=TOKENS)
    return backward_of(output.loss)


@pytest.mark.parametrize("build", [gpt2, with_lora])
@pytest.mark.parametrize("step", [dropping_outputs, holding_outputs])
def test_a_third_of_the_plain_peak(build, step):
    compare(build, step, share=1 / 3)


def test_a_budget_that_has_no_room_for_the_logits_works_only_if_they_are_dropped(monkeypatch):
    monkeypatch.setattr(
        "torch_memkit.checkpoint._driver.head_widths", lambda model: []
    )  # As for a head that is not found.

    def build():
        return gpt2(vocabulary=4000)

    with pytest.raises(ValueError, match="smallest budget") as refusal:
        memkit.auto_checkpoint(fresh(build), 1, kwargs={"input_ids": TOKENS, "labels": TOKENS})
    held, dropped = map(int, re.findall(r"(\d+) bytes", str(refusal.value)))
    assert held - dropped >= TOKENS.numel() * 4000 * 4
    compare(build, holding_outputs, budget=held)
    compare(build, dropping_outputs, budget=dropped)
    model = fresh(build)
    memkit.auto_checkpoint(model, dropped)
    with pytest.raises(ValueError, match=f"smallest budget that works is {held} bytes"):
        holding_outputs(model, 0)
    assert not any(weight.grad.any() for weight in model.parameters())


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_kv_cache_is_appended_to_once_and_never_by_planning():
    caches = []
    for budget in (None, 6 * MiB):
        model = fresh(gpt2)
        inputs = {"input_ids": TOKENS, "labels": TOKENS, "past_key_values": transformers.DynamicCache()}
        plan = budget and memkit.auto_checkpoint(model, budget, kwargs=inputs)
        model(**inputs).loss.backward()
        caches.append(inputs["past_key_values"])
    assert plan.extra_flops > 0 and caches[1].get_seq_length() == TOKENS.shape[1]
    for ours, theirs in zip(caches[1].layers, caches[0].layers, strict=True):
        assert_same(ours.keys, theirs.keys)


def test_generating_is_unaffected():
    plain, model = fresh(gpt2).eval(), fresh(gpt2).eval()
    memkit.auto_checkpoint(model, 1)
    assert_same(*(each.generate(TOKENS[:1, :5], max_new_tokens=5, pad_token_id=0) for each in (model, plain)))


@pytest.mark.parametrize("bf16", [False, True])
def test_the_trainer_with_lora_accumulation_and_varying_lengths(bf16, tmp_path):
    samples = [{"input_ids": TOKENS[index % 4, : 20 + 5 * index], "ignored": 0} for index in range(16)]

    def pad(rows):
        assert all(list(row) == ["input_ids"] for row in rows), "the Trainer could not read forward's signature"
        ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], True, -100)
        return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": ids}

    def run(budget):
        model, peaks = fresh(with_lora), []

        class Measuring(transformers.Trainer):
            def training_step(self, *arguments):
                losses, step = [], super().training_step
                peaks.append(profiled_peak(lambda: losses.append(step(*arguments))))
                return losses[0]

        if budget:
            memkit.auto_checkpoint(model, budget)
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, bf16=bf16, report_to=[], **options)
        loss = Measuring(model, arguments, pad, samples).train().training_loss
        return model, loss, max(peaks)

    expected, plain_loss, plain_peak = run(None)
    model, loss, peak = run(plain_peak // 3)
    assert loss == plain_loss and peak <= plain_peak // 3
    assert_same_module(model, expected)


def test_a_lazy_model_is_given_storage_outside_the_budget():
    expected = train(fresh(gpt2), dropping_outputs, 1)[0]
    torch.manual_seed(0)
    with memkit.lazy_alloc():
        model = gpt2()
    memkit.auto_checkpoint(model, expected.peak // 3)
    assert_same(dropping_outputs(model, 0), expected.seen["result"])
