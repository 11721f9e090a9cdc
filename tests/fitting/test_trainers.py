"""As users train: in the Trainer, in Lightning, with PEFT, and on several ranks."""

import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import torch_memkit as memkit
from tests.checkpoint.test_ranks import replicated, sharded
from tests.fitting.support import BUDGET, batch, loss_of, network
from tests.support import MiB, assert_same, assert_same_module, run_python

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:fit")]
TOKENS = torch.randint(4000, (12, 64), generator=torch.Generator().manual_seed(0))


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_layer": 6, "n_embd": 128, "n_head": 2, "vocab_size": 4001, "n_positions": 64}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


@pytest.mark.parametrize("adapters", [False, True])
def test_the_trainer_trains_evaluates_saves_resumes_and_generates(adapters, tmp_path):
    import peft

    def train(budget, resume):
        model, data = gpt2(), [{"input_ids": row, "labels": row} for row in TOKENS]
        plan = budget and memkit.fit(model, budget)
        if adapters:
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
        steps = {"max_steps": 3, "save_steps": 2, "eval_steps": 2, "logging_steps": 1, "eval_strategy": "steps"}
        sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "prediction_loss_only": True}
        arguments = transformers.TrainingArguments(
            tmp_path / str(budget), use_cpu=True, report_to=[], disable_tqdm=True, **steps, **sizes
        )
        trainer = transformers.Trainer(model, arguments, memkit.collate, data, data[:4])
        trainer.train(resume and str(tmp_path / str(budget) / "checkpoint-2"))
        assert not budget or (plan.moved_bytes > 0 and all(map(memkit.is_lazy, model.parameters())))
        losses = [entry.get("loss", entry.get("eval_loss")) for entry in trainer.state.log_history]
        return model, losses, model.eval().generate(input_ids=TOKENS[:1, :4], max_new_tokens=3).tolist()

    for resume in (None, True):
        ours, theirs = train(8 * MiB, resume), train(None, resume)
        assert ours[1:] == theirs[1:]
        assert_same_module(ours[0], theirs[0])
    files = [next((tmp_path / str(budget) / "checkpoint-2").glob("*.safetensors")) for budget in (8 * MiB, None)]
    assert files[0].read_bytes() == files[1].read_bytes()


def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.first, self.second = network()[:2], network()[2:]

        def training_step(self, batch):
            return self.second(self.first(batch)).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def train(budget):
        task = Task()
        plan = budget and memkit.fit(task, budget)
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=2, gradient_clip_val=0.5, default_root_dir=tmp_path / str(budget), **quiet
        )
        trainer.fit(task, torch.utils.data.DataLoader(batch(128), 64))
        assert not budget or (plan.moved_bytes > 0 and all(map(memkit.is_lazy, task.parameters())))
        return task

    assert_same_module(train(BUDGET), train(None))


def check_rank(rank, wrap, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)

    def train(budget):
        model = network()
        if budget and wrap is replicated:
            memkit.fit(model, budget)
        model = wrap(model)
        plan = budget and wrap is sharded and memkit.fit(model, budget)
        optimizer = torch.optim.AdamW(model.parameters())
        for index in range(3):
            loss_of(model, 2 * index + rank).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step(), optimizer.zero_grad()
        assert not budget or (plan.predicted_peak <= budget if plan else all(map(memkit.is_lazy, model.parameters())))
        return [t.to_local() if hasattr(t, "to_local") else t for t in model.state_dict().values()]

    warnings.filterwarnings("error", "fit")
    actual = train(5 * MiB if wrap is replicated else 9 * MiB)
    list(map(assert_same, actual, train(None)))
    dist.destroy_process_group()


@pytest.mark.parametrize("wrap", ["replicated", "sharded"])
def test_two_ranks(wrap, tmp_path):
    run_python(f"""
        from tests.fitting.test_trainers import check_rank, {wrap}

        torch.multiprocessing.start_processes(check_rank, ({wrap}, {str(tmp_path / "store")!r}), 2, start_method="fork")
    """)
