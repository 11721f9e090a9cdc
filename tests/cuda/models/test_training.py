"""Real architectures, with fused attention and cuDNN, trained as users train them."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import torch_memkit as memkit
from tests.checkpoint.support import fresh
from tests.cuda.support import workspace
from tests.cuda.test_checkpoint import compare
from tests.support import MiB, assert_same_module
from tests.weights.lora import check_lora_with_both_budgets, llama


@pytest.fixture(autouse=True)
def repeatable():
    """The promise holds where plain torch repeats itself. Attention does on sequences this short."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        yield


def tokens():
    return torch.randint(256, (16, 64), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("offload", [False, True])
def test_a_llama_trains_in_the_trainer(offload, tmp_path):
    def train(budget):
        model, data = fresh(llama), [{"input_ids": row, "labels": row} for row in tokens()]
        plan = budget and memkit.auto_checkpoint(model, budget, offload=offload)
        options = {"max_steps": 3, "bf16": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
        arguments = transformers.TrainingArguments(tmp_path, **options)
        arguments._n_gpu = 1  # Or else it would spread the model over all of a machine's GPUs.
        with memkit.track() as record:
            transformers.Trainer(model, arguments, memkit.collate, data).train()
        assert model.device.type == "cuda" and record.peak_bytes > MiB
        return model, plan

    (model, plan), (expected, _) = train(12 * MiB + workspace()), train(None)
    assert plan.extra_flops > 0 or "Parked" in str(plan)
    assert_same_module(model, expected)


def test_fit_trains_saves_and_resumes_in_the_trainer_in_bfloat16(tmp_path):
    def train(folder, budget, resume=None):
        model, data = fresh(llama), [{"input_ids": row, "labels": row} for row in tokens()]
        plan = budget and memkit.fit(model, budget)  # On the CPU, since it is the Trainer that moves the model.
        options = {"max_steps": 4, "save_steps": 2, "bf16": True, "report_to": [], "disable_tqdm": True}
        arguments = transformers.TrainingArguments(tmp_path / folder, per_device_train_batch_size=2, **options)
        arguments._n_gpu = 1
        transformers.Trainer(model, arguments, memkit.collate, data).train(resume)
        assert model.device.type == "cuda" and (not plan or plan.moved_bytes > 0)
        last = tmp_path / folder / "checkpoint-4"
        return load_file(last / "model.safetensors"), torch.load(last / "optimizer.pt", "cpu")["state"]

    # Half of the weights, their gradients and AdamW's state.
    budget = 2 * sum(weight.nbytes for weight in llama().parameters()) + workspace()
    expected = train("plain", None)
    torch.testing.assert_close(train("fit", budget), expected, rtol=0, atol=0)
    resumed = train("resumed", budget, str(tmp_path / "fit" / "checkpoint-2"))
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


def test_a_llama_trains_in_lightning():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = fresh(llama)

        def training_step(self, batch):
            return self.model(batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def train(task, loader):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        lightning.Trainer(accelerator="cuda", devices=1, max_epochs=1, precision="bf16-mixed", **quiet).fit(
            task, loader
        )
        return task

    expected, task = train(Task(), torch.utils.data.DataLoader(tokens(), 8)), Task()
    plan = memkit.auto_checkpoint(task.model, 12 * MiB + workspace())
    assert_same_module(train(task, memkit.DataLoader(tokens(), 8, device="cuda")), expected)
    assert plan.extra_flops > 0


def test_gpt2_with_dropout_in_efficient_attention():
    config = transformers.GPT2Config(n_layer=6, n_embd=64, n_head=2, vocab_size=256, use_cache=False)
    compare(
        lambda: transformers.GPT2Model(config).cuda(), tokens().cuda(), 0.4, loss=lambda out: out[0].square().mean()
    )


def test_resnet18():
    import torchvision

    compare(lambda: torchvision.models.resnet18(num_classes=8).cuda(), torch.randn(16, 3, 96, 96).cuda(), 0.85, steps=2)


@pytest.mark.parametrize("weights_first", [False, True])
def test_lora_with_offloaded_weights_and_a_budget_for_activations(weights_first):
    check_lora_with_both_budgets(torch.device("cuda"), weights_first)
