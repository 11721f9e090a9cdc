"""Tracking beside the other features, and beside torch's own."""

import contextlib
import gc

import pytest
import torch
from torch import fx, nn
from torch.utils.checkpoint import checkpoint

import torch_memkit as memkit
from benchmarks.measure import profiled_peak
from tests.support import MiB, assert_same_module
from tests.tracking.support import Net, Training, batch, spike, table
from torch_memkit import _native
from torch_memkit._sizes import format_size


def test_lazy_weights_stay_lazy_until_they_are_used():
    gc.collect()
    others = _native.extension().lazy_bytes()
    with memkit.track() as record:
        with memkit.lazy_alloc():
            model = Net()
        spike()
        model.first(batch())
    assert not memkit.is_lazy(model.first) and memkit.is_lazy(model.second)
    lazy = [format_size(others + size * MiB) for size in (3, 2)]
    assert f"Still lazy: {lazy[0]} at the peak, {lazy[1]} at the end" in record.summary()
    assert _native.extension().lazy_bytes() == others + 2 * MiB
    del model
    assert _native.extension().lazy_bytes() == others


def test_weights_that_are_born_in_the_forward_pass_are_weights():
    with memkit.lazy_alloc():
        model = Net()
    with memkit.track() as record:
        model(batch())
        spike()
    assert table(record)["allocated in it"] == {"Weights": "3.0 MiB", "Temporaries": "64.0 MiB"}


def deep():
    layers = (layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.GELU()))
    return nn.Sequential(*layers), torch.randn(4096, 64)


def test_auto_checkpoint_keeps_its_budget():
    plain, tracked = Training(deep), Training(deep)
    budget = profiled_peak(plain.steps) * 2 // 3
    plan = memkit.auto_checkpoint(tracked.model, budget)
    tracked.steps(1)
    with memkit.track() as record:
        expected = profiled_peak(lambda: tracked.steps(2))
    assert plan.extra_flops > 0 and record.peak_bytes == expected <= budget
    assert_same_module(tracked.model, plain.model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_checkpoint_recomputes_under_the_modules_names(reentrant):
    model, x, calls = Net(), batch().requires_grad_(), []
    model.second.register_forward_pre_hook(lambda *_: spike() if calls else calls.append(1))
    with memkit.track() as record:
        checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert "in the forward pass of Net.second\n" in record.summary()
    assert table(record)["Net.first"] == {"Weights": "1.0 MiB", "Activations": "1.0 MiB"}


@pytest.mark.filterwarnings("ignore:.*no accelerator")
def test_pinned_alloc_and_stream_safe_change_nothing():
    expected = profiled_peak((plain := Training()).steps)
    tracked = Training()
    with memkit.stream_safe(), memkit.track() as record, memkit.pinned_alloc():
        tracked.steps()
    assert record.peak_bytes == expected
    assert_same_module(tracked.model, plain.model)


def test_schedule_does_not_take_the_hooks_for_a_users():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(8, 512) for _ in range(3))

        def forward(self, x):
            return sum(wide.sum() for wide in [layer(x) for layer in self.layers])

    def order(module):
        return [node.name for node in module.graph.nodes]

    traced, x = fx.symbolic_trace(Branches().requires_grad_(False)), torch.ones(64, 8)
    with memkit.track():
        tracked = memkit.schedule(traced, x)
    assert order(tracked) == order(memkit.schedule(traced, x)) != order(traced)


@pytest.mark.filterwarnings("error:.*global hooks")
@pytest.mark.parametrize("tracked_first", [False, True])
def test_torch_compile_compiles_one_graph_with_or_without_tracking(tracked_first):
    graphs, x = [], batch()
    torch.compiler.reset()
    compiled = torch.compile(Net(), backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)
    with memkit.track() if tracked_first else contextlib.nullcontext():
        compiled(x)
    expected = profiled_peak(lambda: compiled(x))
    with memkit.track() as record:
        compiled(x)
    assert (len(graphs), record.peak_bytes) == (1, expected)
    assert table(record)["Net.second"] == {"Weights": "2.0 MiB"}
    assert "in the forward pass of Net" in record.summary()


def test_a_compiler_that_was_reset_inside_the_block_still_makes_one_graph():
    model, x = Net(), batch()
    with memkit.track():
        torch.compiler.reset()
        output = torch.compile(model, backend="eager", fullgraph=True)(x)
    assert torch.equal(output, model(x))


def test_a_graph_break_keeps_the_calls_balanced():
    class Broken(Net):
        def forward(self, x):
            hidden = self.first(x)
            torch._dynamo.graph_break()
            return self.second(hidden)

    torch.compiler.reset()
    compiled = torch.compile(nn.Sequential(Broken()), backend="eager")
    with memkit.track() as record:
        compiled(batch()).sum().backward()
        spike()
    assert "outside any module\n" in record.summary()
    assert table(record)["Sequential.0.second"] == {"Weights": "2.0 MiB", "Gradients": "2.0 MiB"}


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_owns_its_weights():
    scripted = torch.jit.script(Net())
    with memkit.track() as record:
        scripted(batch())
    assert table(record)["RecursiveScriptModule.second"] == {"Weights": "2.0 MiB"}


def test_the_profiler_inside_a_block_sees_the_same_operators_and_peak():
    def operators(work):
        with torch.profiler.profile() as profile:
            work()
        return [event.name for event in profile.events()]

    plain, first, second = Training(), Training(), Training()
    with memkit.track():
        names = operators(first.steps)
    with memkit.track() as record:
        expected = profiled_peak(second.steps)
    assert (names, record.peak_bytes) == (operators(plain.steps), expected)


def test_the_transformers_trainer_trains_to_the_same_weights(tmp_path):
    transformers = pytest.importorskip("transformers")

    def trainer():
        torch.manual_seed(0)
        config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=256, n_positions=32)
        data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(256, (24, 32))]
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=3, use_cpu=True, save_strategy="no", report_to=[], disable_tqdm=True
        )
        return transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data)

    expected = profiled_peak((plain := trainer()).train)
    tracked = trainer()
    with memkit.track() as record:
        tracked.train()
    assert record.peak_bytes == pytest.approx(expected, rel=0.02)
    assert table(record)["Total"]["Weights"] == format_size(sum(w.nbytes for w in plain.model.parameters()))
    assert {"Activations", "Optimizer state"} <= table(record)["Total"].keys()
    assert_same_module(tracked.model, plain.model)
