"""A dry run beside the real run on the CPU, and what it does with values."""

import contextlib
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torch_memkit as memkit
from benchmarks.measure import PeakMemory
from tests.checkpoint.heads import LOGITS, LanguageModel
from tests.support import MiB, run_python
from tests.tracking.support import Net, batch, table
from torch_memkit._compat import cublas


def peaks(work):
    found = []
    for dry_run in (False, True):
        torch.manual_seed(0)
        with memkit.track(dry_run=dry_run) as record:
            work()
        found.append(record)
    return found


def train(model, loss, make_optimizer=torch.optim.AdamW):
    optimizer = make_optimizer(model.parameters())
    for _ in range(2):
        loss(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def encoder(**options):
    return nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True, **options) for _ in range(2)))


def cnn():
    first = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(inplace=True), nn.Conv2d(32, 32, 3, groups=32)
    return nn.Sequential(*first, nn.Conv2d(32, 40, 3, 2), nn.MaxPool2d(2), nn.Conv2d(40, 64, 1))


def language_model(kind, **settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 2000, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(kind, **sizes, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def text_loss(model, device="cpu"):
    tokens = torch.randint(2000, (4, 64)).to(device)
    mask = torch.ones_like(tokens)
    mask[1:, 40:] = 0
    return model(tokens, attention_mask=mask, labels=tokens).loss


def autocast_loss(model):
    with torch.autocast("cpu", torch.bfloat16):
        return model(batch()).float().square().mean()


JOBS = {
    "linear": lambda: train(Net(), lambda model: functional.mse_loss(model(batch()), torch.ones(512, 1024))),
    "fused": lambda: train(Net(), lambda model: model(batch()).sum(), lambda p: torch.optim.Adam(p, fused=True)),
    "autocast": lambda: train(Net(), autocast_loss),
    "encoder": lambda: train(encoder(), lambda model: model(torch.randn(8, 64, 128)).mean()),
    "fused attention": lambda: train(encoder(dropout=0), lambda model: model(torch.randn(8, 64, 128)).mean()),
    "checkpoint": lambda: train(encoder(), lambda m: checkpoint(m, torch.randn(8, 64, 128), use_reentrant=False).sum()),
    "cnn": lambda: train(cnn(), lambda model: model(torch.randn(16, 3, 48, 48)).mean()),
    "lstm": lambda: train(nn.LSTM(96, 128, 2), lambda model: model(torch.randn(40, 32, 96))[0].mean()),
    "padded lstm": lambda: train(nn.LSTM(256, 256, 2), lambda model: model(torch.randn(32, 32, 256))[0].sum()),
    "gpt2": lambda: train(language_model("gpt2"), text_loss),
    "llama": lambda: train(language_model("llama", intermediate_size=256, num_key_value_heads=2), text_loss),
    "mixtral": lambda: train(language_model("mixtral", intermediate_size=256, num_key_value_heads=2), text_loss),
}


@pytest.mark.parametrize("name", JOBS)
def test_it_has_the_real_runs_peak(name):
    real, dry = peaks(JOBS[name])
    assert dry.peak_bytes == pytest.approx(real.peak_bytes, rel=0.02)
    assert real.peak_bytes > 8 * MiB and dry.reserved_bytes == dry.peak_bytes


def test_it_has_the_real_runs_table_and_leaks():
    def work():
        model, kept = Net(), []
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(5):
            kept.append(model(batch()))
            kept[-1].square().mean().backward()
            optimizer.step()

    real, dry = peaks(work)
    assert table(dry)["Total"] == table(real)["Total"] and table(dry)["Net.first"] == table(real)["Net.first"]
    assert dry.leaks == real.leaks != [] and dry.to_dict().keys() == real.to_dict().keys()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("channels", "options"),
    [
        ((3, 64), {"kernel_size": 7, "stride": 2}),
        ((8, 16), {"kernel_size": 3}),
        ((64, 128), {"kernel_size": 3}),
        ((64, 32), {"kernel_size": 1}),
        ((64, 128), {"kernel_size": 3, "stride": 2}),
        ((96, 96), {"kernel_size": 3, "groups": 96}),
    ],
)
def test_a_convolution_takes_what_the_real_one_does(channels, options, training):
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("oneDNN's kernels have only been compared with the model under AVX-512")
    layer, x = nn.Conv2d(*channels, **options), torch.randn(16, channels[0], 40, 40, requires_grad=channels[0] > 3)
    inputs = [each for each in (x, *layer.parameters()) if each.requires_grad]
    real, dry = peaks(lambda: torch.autograd.grad(layer(x).sum(), inputs) if training else layer(x))
    assert dry.peak_bytes == pytest.approx(real.peak_bytes, rel=0.04)


@pytest.mark.real_memory
def test_it_takes_no_memory():
    with memkit.track(dry_run=True):
        train(Net(), lambda model: model(batch()).sum())  # Imports.
    with PeakMemory() as real, memkit.track(dry_run=True) as record:
        train(nn.Linear(300_000, 300_000, bias=False), lambda model: model(torch.randn(64, 300_000)).sum())
    assert record.peak_bytes > 4 * 4 * 300_000**2 and real.bytes < 64 * MiB


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_small_tensors_have_their_real_values(device):
    def work(device):
        lengths = torch.tensor([3, 1, 2], device=device)
        mask = torch.arange(4, device=device) < lengths[:, None]
        widths = torch.linspace(0, 1, 5, device=device).mul_(8).round().int()
        return mask.nonzero().tolist(), widths.unique().tolist(), int(lengths.repeat_interleave(lengths).sum())

    expected = work("cpu")
    with memkit.track(dry_run=True) as record:
        assert work(device) == expected
    assert "made up" not in record.summary() and "bound" not in record.summary()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_loss_is_a_finite_placeholder_and_a_branch_on_one_is_noted(device):
    with memkit.track(dry_run=True) as record:
        output = Net().to(device)(batch(device))
        assert output.mean().item() == float(output[3, 4].detach()) == 1 and f"{output.sum():.1f}" == "1.0"
        assert "made up" not in record.summary()
        assert torch.isfinite(output).all() and not output.sum().isnan()
    assert f"may take another path: {__file__}:" in record.summary()


@pytest.mark.parametrize(
    "select",
    [torch.nonzero, torch.unique, lambda x: x[x > 0], lambda x: x[x[:, 0] > 0], lambda x: x.masked_select(x > 0)],
)
def test_a_shape_that_depends_on_data_takes_its_bound_and_says_so(select):
    largest = select(torch.arange(1.0, 300 * 200 + 1).view(300, 200)).shape
    with memkit.track(dry_run=True) as record:
        assert select(torch.randn(300, 200)).shape == largest
    assert f"upper bound was taken: {__file__}:" in record.summary()


@torch.library.custom_op("memkit_test::without_meta", mutates_args=())
def without_meta(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: batch().repeat_interleave(batch()[0].long(), 0), "cannot bound the shape of repeat_interleave"),
        (lambda: batch().to_sparse(), "cannot model _to_sparse"),
        (lambda: without_meta(batch()), "without_meta"),
        (lambda: batch() @ torch.ones(100, 1000), "512.*100"),
        (lambda: torch.ones(4, device="cuda:1"), "one card"),
    ],
)
def test_what_it_cannot_do_raises(work, message):
    with pytest.raises(RuntimeError, match=message), memkit.track(dry_run=True):
        work()


def test_lazy_and_offloaded_weights_are_refused_and_unharmed():
    torch.manual_seed(0)
    expected = Net()(batch())
    torch.manual_seed(0)
    with memkit.lazy_alloc():
        model = Net()
    for offloads in (False, True):
        if offloads:
            memkit.offload_weights(model, "2MiB")
        with pytest.raises(RuntimeError, match="a dry run cannot model"), memkit.track(dry_run=True):
            model(batch()).sum().backward()
        assert torch.equal(model(batch()), expected)


def test_compiled_code_runs_as_written_and_says_so():
    def fail(*_):
        raise AssertionError

    with memkit.track(dry_run=True) as record:
        torch.compile(Net(), backend=fail)(batch())
    assert record.peak_bytes == 7 * MiB and "Compiled code ran as it was written" in record.summary()


def test_other_threads_compute_for_real_unless_they_are_given_a_placeholder():
    results = {}

    def work(placeholder):
        results.update(real=(batch() @ batch()).sum().item(), dry=(placeholder @ placeholder).sum().item())
        with contextlib.suppress(RuntimeError), memkit.track(dry_run=True):
            results["second"] = True

    with memkit.track(dry_run=True):
        thread = threading.Thread(target=work, args=[batch()])
        thread.start(), thread.join()
    assert results == {"real": 512**3, "dry": 1}


def test_blocks_nest():
    with memkit.track(dry_run=True, gpu="H100") as outer:
        with memkit.track() as plain, memkit.track(dry_run=True) as inner:
            batch("cuda")
        with pytest.raises(ValueError, match="inside one on H100"), memkit.track(dry_run=True, gpu="T4"):
            pass
        assert batch().sum() == 1
    assert [(each.peak_bytes, each.to_dict()["gpu"]) for each in (outer, plain, inner)] == [(MiB, "H100 80GB")] * 3


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_it_sees_through_auto_checkpoint(device):
    def step(budget, dry_run=True):
        with memkit.track(dry_run=dry_run):
            model = nn.Sequential(encoder(), encoder(), encoder()).to(device)
            x = torch.randn(16, 64, 128, device=device)
            model(x).mean().backward()
            plan = budget and memkit.auto_checkpoint(model, budget, x)
            model(x).mean().backward()
            with memkit.track() as record:
                model(x).mean().backward()
        return record.peak_bytes, plan

    plain, _ = step(None)
    peak, plan = step(plain // 3)
    assert plain // 6 < peak <= plain // 3 * (1 if device == "cpu" else 1.1) and plan.extra_flops > 0
    if device == "cpu":
        assert peak == pytest.approx(step(plain // 3, dry_run=False)[0], rel=0.02)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.usefixtures("one_thread")
def test_it_sees_through_fit_and_logits_in_pieces(device):
    def train(budget, dry_run=True, with_workspace=True):
        with memkit.track(dry_run=dry_run):
            model = LanguageModel()
            workspace = cublas.bytes_of_each_product(torch.device(device)) * with_workspace
            plan = memkit.fit(model, budget + workspace, device=device)
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            for _ in range(3):
                model()[0].backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step(), optimizer.zero_grad()
            return plan.predicted_peak - workspace, plan.moved_bytes, "Logits: in pieces" in str(plan)

    peak, moved, is_in_pieces = train(LOGITS // 2)
    assert peak <= LOGITS // 2 and moved > 0 and is_in_pieces
    with pytest.raises(ValueError, match="smallest budget"):
        train(LOGITS // 20, with_workspace=False)
    if device == "cpu":
        assert (peak, moved) == pytest.approx(train(LOGITS // 2, dry_run=False)[:2], rel=0.05)


def test_logits_in_pieces_can_be_made_whole_and_can_outlive_a_dry_run_for_an_absent_gpu():
    run_python("""
        from tests.checkpoint.heads import LOGITS, LanguageModel
        from torch_memkit._compat import cublas

        with memkit.track(dry_run=True, gpu="H100"):
            budget = LOGITS + cublas.bytes_of_each_product(torch.device("cuda"))
            plan = memkit.fit(model := LanguageModel(), budget, device="cuda")
            loss, logits = model()
            loss.backward()
            assert "Logits: " in str(plan) and logits.detach().sort().values.shape == logits.shape
        del plan, model, loss, logits
    """)


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_a_mixture_of_experts_is_near_its_real_peak(experts):
    transformers = pytest.importorskip("transformers")

    def peak(dry_run):
        torch.manual_seed(0)
        sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 500}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.Qwen3MoeConfig(num_experts=8, num_experts_per_tok=2, use_cache=False, **sizes, **heads)
        with memkit.track(dry_run=dry_run) as record:
            model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=experts)
            tokens = torch.randint(500, (4, 256))
            model(tokens, labels=tokens).loss.backward()
        return record.peak_bytes

    assert peak(dry_run=True) == pytest.approx(peak(dry_run=False), rel=0.1)
