import itertools
import random
import re

import pytest
import torch
from torch.nn.attention import SDPBackend

import torch_memkit as memkit
from benchmarks.measure import profiled_peak
from tests.support import MiB, assert_same_module, run_python
from tests.tracking.support import Net, Training, batch, block, convolutions, mlp, spike, table
from torch_memkit import _cards
from torch_memkit.dry_run import _composites


@pytest.mark.parametrize("make", [mlp, convolutions])
def test_training_has_the_profilers_peak_and_the_plain_results(make):
    plain = Training(make, "cuda").steps()
    tracked = Training(make, "cuda")
    with memkit.track() as record:
        expected = profiled_peak(tracked.steps, "cuda")
    assert record.peak_bytes == expected > 0
    assert record.summary().startswith("Peak on cuda:0") and "\nPeak on cpu" in record.summary()
    assert_same_module(tracked.model, plain.model)


@pytest.mark.parametrize("seed", range(3))
def test_blocks_count_as_the_allocator_rounds_them_and_older_ones_lower_the_level(seed):
    choices = random.Random(seed)

    def some_bytes():
        return torch.empty(choices.randrange(1, choices.choice([2000, 12 * MiB])), dtype=torch.uint8, device="cuda")

    held = [some_bytes() for _ in range(8)]
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    with memkit.track() as record:
        for _ in range(200):
            held[choices.randrange(8)] = some_bytes()
            assert record.peak_bytes == torch.cuda.max_memory_allocated() - start


def test_memory_from_before_the_block_is_accounted_for():
    older = block(20, "cuda")
    with memkit.track() as record:
        del older
        spike("cuda")
    assert record.peak_bytes == 44 * MiB
    assert "of the memory from before the block: 20.0 MiB" in record.summary()


def test_the_backward_thread_is_followed():
    model, x = Net().cuda(), batch("cuda")
    model.first.register_forward_hook(lambda *call: call[2].register_hook(lambda _: spike("cuda")) and None)
    model(x).sum().backward()  # On a GPU, this leaves cuBLAS its workspace.
    model.zero_grad()
    with memkit.track() as record:
        model(x).sum().backward()
    assert "in the backward pass of Net.first\n" in record.summary()
    assert table(record)["Net.second"] == {"Weights": "2.0 MiB", "Gradients": "2.0 MiB", "Temporaries": "1.0 MiB"}


def test_the_users_peak_and_history_are_left_alone():
    spike("cuda")
    highest = torch.cuda.max_memory_allocated()
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    try:
        with memkit.track() as record:
            block(2, "cuda")
        block(4, "cuda")
        events = torch.cuda.memory._snapshot()["device_traces"][0]
    finally:
        torch.cuda.memory._record_memory_history(None)
    assert [event["size"] for event in events if event["action"] == "alloc"] == [2 * MiB, 4 * MiB]
    assert (record.peak_bytes, torch.cuda.max_memory_allocated()) == (2 * MiB, highest)


def test_pinned_bytes_of_the_pool_of_torch_and_in_place():
    run_python("""
        from tests.tracking.support import block
        torch.cuda.init()
        with memkit.track() as record:
            with memkit.pinned_alloc():
                pooled = block(1)
            torchs, in_place = block(2).pin_memory(), memkit.pin_(block(4))
            torch.nn.Identity()(pooled)
            del pooled, in_place
        assert "Pinned: 7.0 MiB at the highest reading, 2.0 MiB at the end" in record.summary(), record.summary()
    """)


def test_copies_under_stream_safe_are_counted():
    source = torch.arange(MiB, dtype=torch.float32)
    with memkit.track() as record, memkit.stream_safe(max_pending="1MiB"):
        back = memkit.to_device(memkit.to_device(source, "cuda") * 2, "cpu")
    assert record.peak_bytes == 8 * MiB and torch.equal(back, source * 2)


def test_it_starts_no_cuda_and_sees_one_that_starts_inside_the_block():
    run_python("""
        with memkit.track() as record:
            torch.nn.Linear(4, 4)(torch.ones(4))
            assert record.summary().startswith("Peak on cpu") and not torch.cuda.is_initialized()
            torch.empty(1024, device="cuda")
        assert record.summary().startswith("Peak on cuda:0: 4.0 KiB")
    """)


def test_the_summary_says_when_the_allocator_reports_nothing():
    code = """
        torch.cuda.init()
        with memkit.track() as record:
            pass
        assert "CUDA memory was not counted" in record.summary()
    """
    run_python(code, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")


def test_reserved_bytes_are_the_allocators():
    torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_reserved()
    with memkit.track() as record:
        block(30, "cuda"), torch.cuda.empty_cache()
        block(41, "cuda"), block(44, "cuda")
    assert record.reserved_bytes == torch.cuda.max_memory_reserved() - start > record.peak_bytes


def test_leaks_on_the_device_and_on_the_host():
    model, x, kept = Net().cuda(), batch("cuda"), []
    optimizer = torch.optim.SGD(model.parameters())
    with memkit.track() as record:
        for _ in range(5):
            model(x).sum().backward()
            kept += [model.second.weight.grad, x.cpu()]
            optimizer.step(), optimizer.zero_grad()
    line = test_leaks_on_the_device_and_on_the_host.__code__.co_firstlineno + 5
    found = [(each["device"], each["file"], each["line"], each["module"]) for each in record.to_dict()["leaks"]]
    assert found == [("cuda:0", __file__, line, "Net.second"), ("cpu", __file__, line + 1, "")]


def test_out_of_memory_names_the_gaps_and_a_budget_that_works():
    code = """
        import re
        from torch import nn
        from tests.cuda.support import workspace
        torch.cuda.set_per_process_memory_fraction(300 * 2**20 / torch.cuda.get_device_properties(0).total_memory)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(100))).cuda()
        x = torch.ones(12000, 64, device="cuda")
        try:
            with memkit.track() as record:
                model(x).sum().backward()
        except torch.OutOfMemoryError:
            gaps = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        data = record.to_dict()["out_of_memory"]
        assert abs(data["fragmented_bytes"] - gaps) <= x.nbytes < gaps, data["fragmented_bytes"]
        assert data["requested_bytes"] in (x.nbytes, workspace())
        print(record.summary())
        memkit.auto_checkpoint(model, re.search(r'auto_checkpoint.model, "(.*)".$', record.summary())[1], x)
        model(x).sum().backward()
    """
    assert re.search(r"Of 300.0 MiB, tensors held .* was lost to fragmentation", run_python(code).stdout)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older allocators break ties by the driver's addresses")
def test_a_dry_run_has_the_real_allocators_levels_after_every_request():
    run_python("""
        import random
        def levels(seed):
            choices, held, found = random.Random(seed), [None] * 12, []
            for _ in range(400):
                size = choices.randrange(1, choices.choice([2000, 2 << 20, 12 << 20, 40 << 20]))
                held[choices.randrange(12)] = torch.empty(size, dtype=torch.uint8, device="cuda")
                if choices.random() < 0.02:
                    torch.cuda.empty_cache()
                found.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
            return found
        for seed in range(3):
            with memkit.track(dry_run=True):
                modelled = levels(seed)
            assert torch.cuda.memory_reserved() == 0
            real = levels(seed)
            torch.cuda.empty_cache()
            assert modelled == real, seed
    """)


def test_a_dry_run_has_the_real_runs_peaks():
    run_python("""
        from torch import nn
        def train():
            model = nn.Sequential(nn.Embedding(999, 256), nn.TransformerEncoderLayer(256, 4, 1024)).cuda()
            optimizer = torch.optim.AdamW(model.parameters())
            for _ in range(2):
                with torch.autocast("cuda", torch.bfloat16):
                    model(torch.randint(999, (64, 32), device="cuda")).float().square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
        with memkit.track(dry_run=True) as dry:
            train()
        with memkit.track() as real:
            train()
        assert dry.to_dict()["gpu"] == torch.cuda.get_device_name()
        for name in "peak_bytes", "reserved_bytes":
            assert abs(getattr(dry, name) / getattr(real, name) - 1) < 0.02, (dry.summary(), real.summary())
    """)


def test_a_dry_run_leaves_a_model_on_the_gpu_as_it_was():
    def train(interlude):
        training = Training(mlp, "cuda").steps(1)
        if interlude:
            with memkit.track(dry_run=True):
                training.steps(2)
        return training.steps(2).model

    assert_same_module(train(True), train(False))


def test_a_dry_run_chooses_the_kind_of_attention_that_torch_does():
    names = {"math": "MATH", "flash": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION", "cudnn": "CUDNN_ATTENTION"}
    card, differences = _cards.choose(None), []
    dtypes = torch.float32, torch.bfloat16, torch.float64
    for case in itertools.product(dtypes, (20, 64, 320), (4, 2), (False, True), (False, True)):
        dtype, width, heads, masked, causal = case
        query, key = (torch.empty(2, n, 128, width, dtype=dtype, device="cuda").requires_grad_() for n in (4, heads))
        mask = torch.empty(128, 128, dtype=dtype, device="cuda") if masked and not causal else None
        torchs = SDPBackend(torch._fused_sdp_choice(query, key, key, mask, 0.0, causal, enable_gqa=heads != 4)).name
        if names[_composites.attention_backend(card, query, key, key, mask, causal)] != torchs:
            differences.append((case, torchs))
    assert differences == []
