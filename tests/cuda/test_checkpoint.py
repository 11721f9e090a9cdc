import contextlib
import warnings

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_memkit as memkit
from tests.checkpoint.support import Lambda, backward_of, batch, blocks, fresh, smallest_budget
from tests.cuda.support import active_blocks, emulator_only, share_of, workspace
from tests.cuda_emulator.controls import count, held
from tests.support import MiB, assert_same, assert_same_module, run_python


def build():
    return blocks(lambda: nn.Sequential(nn.BatchNorm1d(256), nn.Dropout(0.1)), count=6).cuda()


def step(model, _):
    return backward_of(model(batch(1024).cuda()).square().mean())


def train(budget=None, **options):
    model = fresh(build)
    step(fresh(build), 0)  # cuBLAS takes its workspace once.
    plan, peaks, x = budget and memkit.auto_checkpoint(model, budget, **options), [], batch(1024).cuda()
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        model(x).square().mean().backward()
        peaks.append(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
        torch.optim.SGD(model.parameters(), 0.1).step()
        model.zero_grad(set_to_none=False)
    return model, torch.cuda.get_rng_state(), peaks, plan


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("with_example", [False, True])
def test_training_on_the_device_fits_and_equals_plain_training(offload, with_example):
    expected, generator, plain_peaks, _ = train()
    budget = share_of(max(plain_peaks), 0.4)
    model, state, peaks, plan = train(budget, args=batch(1024).cuda() if with_example else None, offload=offload)
    assert_same_module(model, expected)
    assert_same(state, generator)
    assert max(peaks) <= budget
    assert plan.predicted_peak == pytest.approx(peaks[-1], rel=0.1)


def test_the_smallest_budget_works():
    smallest = smallest_budget(build, step)
    assert max(train(smallest)[2]) <= smallest


@emulator_only
def test_offloading_trades_recomputing_for_pinned_copies():
    budget = share_of(max(train()[2]), 0.4)
    recomputing, blocks_before, copies = train(budget)[3], active_blocks(), count("pinned_copies")
    offloading = train(budget, offload=True)[3]

    def recomputing_cost(plan):
        latest = plan._driver.latest
        ops = [latest.workload.graph.ops[entry] for entry in latest.planned.plan.schedule if entry >= 0]
        return sum(op.cost for op in ops if op.verb == "run")

    assert recomputing_cost(offloading) < 0.75 * recomputing_cost(recomputing)
    assert "Parked in pinned memory" in str(offloading) and count("pinned_copies") > copies
    torch.cuda.synchronize()
    memkit.pinned.empty_cache()
    assert active_blocks() == blocks_before


@emulator_only
def test_offloaded_activations_never_make_the_host_wait_and_are_fetched_ahead():
    budget = share_of(max(train()[2]), 1 / 3)
    model, x = train(budget, offload=True)[0], batch(1024).cuda()
    syncs, stored, before = count("host_syncs"), count("downloaded_bytes"), count("uploaded_bytes")
    loss = model(x).square().mean()
    stored, fetched = count("downloaded_bytes") - stored, []
    model[0].down.weight.register_hook(lambda _: fetched.append(count("uploaded_bytes") - before))
    loss.backward()
    assert count("host_syncs") == syncs + 1  # To learn whether the digests matched.
    # The first block's last layer comes before any node that needs the rest of that block.
    assert fetched == [stored] and stored >= MiB


@emulator_only
def test_the_forward_pass_goes_on_while_a_write_back_waits():
    model, x = train(share_of(max(train()[2]), 1 / 3), offload=True)[0], batch(1024).cuda()
    with memkit.stream_role("d2h") as d2h:
        pass
    before, layers_since = count("downloaded_bytes"), []
    with contextlib.ExitStack() as stall:

        def after_layer(*_):
            if count("downloaded_bytes") > before:  # A kernel that waited for that download would hang.
                layers_since.append(None)
            if len(layers_since) == 2:
                stall.close()

        for layer in model.modules():
            layer.register_forward_hook(after_layer)
        stall.enter_context(held(d2h))
        model(x).sum().backward()
    assert len(layers_since) > 2


def recomputed(layer, shape=(8, 16, 32, 32)):
    """What the tightest plan runs again, for a model made of `layer`. Checks that the budget works."""

    def build():
        return nn.Sequential(*(nn.Sequential(layer(), nn.Tanh()) for _ in range(12))).cuda()

    x = torch.randn(shape, device="cuda", requires_grad=True)
    model = fresh(build)
    plan = memkit.auto_checkpoint(model, smallest_budget(build, lambda model, _: model(x)), x)
    return str(plan).partition("Recomputed:")[2]


def unpool(x):
    pooled, indices = nn.functional.max_pool2d(x, 2, return_indices=True)
    return nn.functional.max_unpool2d(pooled, indices, 2)


def nll(x):
    return x * nn.functional.nll_loss(x, torch.zeros_like(x[:, 0], dtype=torch.long))


UNORDERED = {
    "convolution": lambda: nn.ConvTranspose2d(16, 16, 1),
    "max_unpool2d": lambda: Lambda(unpool),
    "median": lambda: Lambda(lambda x: x - x.median(1, keepdim=True).values),
    "nll_loss2d_forward": lambda: Lambda(nll),
    "cumsum": lambda: Lambda(lambda x: x.cumsum(1)),
    "index_add": lambda: Lambda(lambda x: x.index_add(1, torch.zeros(16, dtype=torch.long, device="cuda"), x)),
}


@pytest.mark.parametrize("name", UNORDERED)
def test_what_a_gpu_computes_in_no_fixed_order_is_never_recomputed(name):
    assert f"× {name}" not in recomputed(UNORDERED[name])


@pytest.mark.parametrize(("layer", "deterministic"), [(nn.Conv2d, False), (nn.ConvTranspose2d, True)])
def test_other_convolutions_are(layer, deterministic):
    with torch.backends.cudnn.flags(enabled=True, deterministic=deterministic):
        assert "× convolution" in recomputed(lambda: layer(16, 16, 1))


def compare(build, x, share, steps=3, loss=lambda output: output.float().square().mean(), **options):
    """Trains both ways, and returns the plan."""

    def run(model):
        peaks = []
        for _ in range(steps):
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_stats()["requested_bytes.all.current"]
            loss(model(x)).backward()
            peaks.append(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
        return peaks[-1], [weight.grad for weight in model.parameters()], torch.cuda.get_rng_state(), torch.rand(3)

    peak, gradients, *generators = run(fresh(build))
    plan = memkit.auto_checkpoint(model := fresh(build), share_of(peak, share), **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "auto_checkpoint")
        our_peak, ours, *our_generators = run(model)
    for actual, expected in zip([*ours, *our_generators], [*gradients, *generators], strict=True):
        assert_same(actual, expected)
    assert our_peak <= share_of(peak, share)
    return plan


def test_with_cudnns_benchmark_the_bits_stay_and_its_search_is_not_counted():
    def build():
        layers = (nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.GELU(), nn.Tanh(), nn.SiLU()) for _ in range(8))
        return nn.Sequential(*layers).cuda()

    with torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=True):
        # A shape that no search has met, and that stays in this thread's cache for the plain run below.
        x = torch.randn(7, 8, 33, 33, device="cuda")
        assert memkit.auto_checkpoint(fresh(build), 6 * MiB, x).predicted_peak <= 6 * MiB
        assert compare(build, x, 0.7).extra_flops > 0


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.rnn = blocks(count=6), nn.LSTM(64, 8, 2, dropout=0.5)

    def forward(self, x):
        return self.rnn(self.before(x))[0]


@pytest.mark.parametrize("with_example", [False, True])
def test_recomputing_dropout_does_not_seed_an_rnns_dropout_again(with_example):
    x = batch(1024).view(16, 64, 64).cuda()
    plan = compare(lambda: Recurrent().cuda(), x, 0.4, args=x if with_example else None)
    assert "native_dropout" in str(plan).partition("Recomputed:")[2]


def test_an_example_leaves_the_dropout_of_an_rnn_that_has_run_as_it_was():
    def second_output(plans):
        model, x = fresh(lambda: Recurrent().cuda()), batch(64).view(8, 8, 64).cuda()
        model(x)
        if plans:
            memkit.auto_checkpoint(model, "1GiB", x)
        return model(x)

    assert_same(second_output(plans=True), second_output(plans=False))


def test_an_example_puts_the_cpus_generator_back_too():
    model = fresh(lambda: blocks(lambda: Lambda(lambda x: x if torch.rand([]) < 0.5 else x.neg())).cuda())
    before = torch.get_rng_state()
    memkit.auto_checkpoint(model, "1GiB", batch().cuda())
    assert_same(torch.get_rng_state(), before)


class Attention(nn.Module):
    def __init__(self, key_heads):
        super().__init__()
        self.query, self.key = nn.Linear(128, 128), nn.Linear(128, 32 * key_heads)

    def forward(self, x):
        query, key = (layer(x).unflatten(-1, (-1, 32)).transpose(1, 2) for layer in (self.query, self.key))
        attended = nn.functional.scaled_dot_product_attention(query, key, key, None, 0.25, enable_gqa=True)
        return attended.transpose(1, 2).flatten(2)


@pytest.mark.parametrize(
    ("backend", "dtype", "key_heads"),
    [("FLASH", torch.bfloat16, 2), ("CUDNN", torch.bfloat16, 2), ("EFFICIENT", torch.float32, 4)],
)
def test_fused_attention_is_recomputed_with_its_dropout(backend, dtype, key_heads):
    def build():
        return nn.Sequential(*(Attention(key_heads) for _ in range(16))).to("cuda", dtype)

    with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
        plan = compare(build, torch.randn(32, 64, 128).to("cuda", dtype), 0.3, steps=2)
    assert f"{backend.lower()}_attention" in str(plan).partition("Recomputed:")[2]


def test_going_over_the_budget_is_noticed():
    model, x = fresh(build), batch(1024).cuda()
    memkit.auto_checkpoint(model, 10 * MiB + workspace())
    with pytest.warns(UserWarning, match="over the budget"):
        for _ in range(2):
            model(x).repeat(1, 64).square().mean().backward()


@pytest.mark.parametrize("allocator", ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_a_first_pass_keeps_its_budget_with_any_allocator(allocator):
    script = """
        import warnings
        from tests.cuda.test_checkpoint import batch, build, fresh, step, workspace

        model, x = fresh(build), batch(1024).cuda()
        warnings.filterwarnings("error", "auto_checkpoint")
        plan = memkit.auto_checkpoint(model, (10 << 20) + workspace())
        for _ in range(3):
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            model(x).square().mean().backward()
        peak = torch.cuda.max_memory_allocated() - before - workspace()
        assert plan.extra_flops > 0 and 8 << 20 < peak < 10.5 * 2**20
    """
    run_python(script, PYTORCH_CUDA_ALLOC_CONF=allocator)


def test_during_graph_capture_it_warns_and_takes_the_plain_path():
    model, x = Lambda(lambda x: x.view(-1)), torch.ones(9, device="cuda", requires_grad=True)
    memkit.auto_checkpoint(model, 1)
    with pytest.warns(UserWarning) as seen, torch.cuda.graph(torch.cuda.CUDAGraph()):
        model(x)
    assert "does nothing during CUDA graph capture" in str(seen[0].message)


def test_a_script_may_end_with_its_backward_pass():
    """On one core, with the GIL never offered, autograd's thread is still cleaning up when Python ends."""
    run_python("""
        import os, sys

        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        sys.setswitchinterval(100)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).cuda()
        memkit.auto_checkpoint(model, "10MiB")
        model(torch.ones(4, 8).cuda()).square().mean().backward()
    """)


def test_a_budget_too_small_for_the_workspace_of_cublas_leaves_that_outside():
    tensors = smallest_budget(build, step) - workspace()
    expected, (model, _, peaks, _) = train()[0], train(tensors)
    assert_same_module(model, expected)
    assert max(peaks) <= tensors + workspace()
