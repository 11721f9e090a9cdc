import copy
import gc
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch_memkit as memkit
from tests.lazy.architectures import from_transformers
from tests.support import MiB, assert_same, assert_same_module, both_ways, run_python
from tests.weights.lora import check_lora_with_both_budgets
from tests.weights.models import bytes_read, network, saved_and_bound, smallest_budget, train

LAYER = 256 * 256 * 4


def deep():
    return network(256, 10)


@pytest.mark.parametrize("prefetch", [0, 1, 3])
@pytest.mark.parametrize("layers", [1.01, 2.5, 6])
def test_outputs_are_bit_equal_and_only_what_is_not_kept_is_read(layers, prefetch, tmp_path):
    model, resident = saved_and_bound(deep, tmp_path)
    memkit.offload_weights(model, int(layers * LAYER), prefetch=prefetch)
    for _ in range(4):
        inputs, before = torch.randn(4, 256), bytes_read()
        assert_same(model(inputs), resident(inputs))
    kept = max(0, int(layers) - 1 - prefetch - 1)
    assert (10 - layers - prefetch) * LAYER <= bytes_read() - before <= (10.2 - kept + prefetch) * LAYER


@pytest.mark.real_memory
def test_resident_memory_keeps_to_the_budget_in_training_and_goes_with_the_model(tmp_path):
    saved_and_bound(lambda: network(2048, 12), tmp_path)
    run_python(
        f"""
        from benchmarks.measure import PeakMemory, resident_bytes
        from tests.weights.models import lazily, network

        network(2048, 1)(torch.randn(2, 2048, requires_grad=True)).sum().backward()
        model = lazily(lambda: network(2048, 12)).requires_grad_(False)
        memkit.lazy_load(model, {str(tmp_path)!r})
        before = resident_bytes()
        with PeakMemory() as peak:
            memkit.offload_weights(model, "70MiB")
            for _ in range(3):
                model(torch.randn(2, 2048, requires_grad=True)).sum().backward()
        assert 48 << 20 < peak.bytes < 80 << 20, peak.bytes
        del model
        assert resident_bytes() - before < 20 << 20
    """,
        MALLOC_MMAP_THRESHOLD_="65536",
    )


MODELS = {
    "attention": (lambda: nn.MultiheadAttention(32, 4, batch_first=True), lambda m, x: m(x, x, x)[0]),
    "encoder": (lambda: nn.TransformerEncoderLayer(32, 4, batch_first=True), lambda m, x: m(x)),
    "lstm": (lambda: nn.LSTM(32, 32, 2), lambda m, x: m(x)[0]),
    "convolution": (lambda: nn.Sequential(nn.Conv1d(5, 9, 3), nn.GroupNorm(3, 9)), lambda m, x: m(x)),
    "autocast": (lambda: nn.Linear(32, 9), lambda m, x: torch.autocast("cpu")(m)(x)),
    "vmap": (lambda: nn.Linear(32, 9), lambda m, x: torch.vmap(m)(x)),
    "experts": (lambda: from_transformers("mixtral"), lambda m, x: m(x.argmax(-1))[0]),
    "state_space": (lambda: from_transformers("mamba"), lambda m, x: m(x.argmax(-1))[0]),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_any_access_works_with_the_smallest_budget(name, grad):
    make, call = MODELS[name]
    model, resident = both_ways(lambda: nn.ModuleList([make(), make()]).eval())
    budget, inputs = smallest_budget(model), torch.randn(2, 5, 32)
    with pytest.raises(ValueError, match="smallest budget"):
        memkit.offload_weights(model, budget - 1)
    memkit.offload_weights(model, budget)
    with torch.set_grad_enabled(grad):
        for ours, theirs in [*zip(model, resident, strict=True)] * 2:
            assert_same(call(ours, inputs), call(theirs, inputs))
    assert all(map(memkit.is_lazy, model.parameters()))


def test_an_operator_that_needs_more_than_foreseen_gets_it_or_names_the_budget(tmp_path):
    model, resident = saved_and_bound(deep, tmp_path)
    memkit.offload_weights(model, 3 * LAYER + 100, prefetch=0)
    for start in (0, 2, 8, 0):
        assert_same(*(torch.cat([layer.weight for layer in net[start : start + 6 : 2]]) for net in (model, resident)))
    with pytest.raises(torch.OutOfMemoryError, match=f"works for it is {4 * LAYER} bytes"):
        torch.cat([layer.weight for layer in model[:8:2]])
    assert_same_module(model, resident)


@pytest.mark.parametrize("born", ["bound", "real"])
def test_full_training_loses_no_write_and_remove_undoes_it(born, tmp_path):
    model, resident = saved_and_bound(deep, tmp_path)
    model = model if born == "bound" else copy.deepcopy(resident)
    weight, inputs = model[0].weight, torch.randn(4, 256)
    handle = memkit.offload_weights(model, 3 * LAYER)
    assert_same_module(train(model, inputs), train(resident, inputs))
    handle.remove(), handle.remove()
    assert weight is model[0].weight and memkit.is_lazy(model) == (born == "bound")
    assert_same_module(train(model, inputs), train(resident, inputs))
    assert not memkit.is_lazy(model)


def test_writes_behind_autograds_back_are_kept(tmp_path):
    model, resident = saved_and_bound(deep, tmp_path)
    memkit.offload_weights(model, 2 * LAYER)
    for net in (model, resident):
        net[0].weight.data += 1
        net[2].weight.data[3].zero_()
        net[4].weight.detach().numpy()[:] = 0.5
        net[6].weight.data = torch.eye(256)
        nn.functional.batch_norm(torch.eye(256), net[8].bias.data, net[10].bias.data, training=True)
    for _ in range(3):
        assert_same(model(torch.eye(256)), resident(torch.eye(256)))
    assert_same_module(model, resident)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_trains_and_merges_on_a_base_that_does_not_fit(checkpointing, tmp_path):
    import peft
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_embd=64, n_layer=3, n_head=2, vocab_size=100, n_positions=16, use_cache=False)
    model, resident = both_ways(lambda: GPT2LMHeadModel(config))
    resident.save_pretrained(tmp_path)
    memkit.lazy_load(model, tmp_path)
    memkit.offload_weights(model, 2 * smallest_budget(model))
    merged = []
    for net in (model, resident):
        torch.manual_seed(0)
        if checkpointing:
            net.gradient_checkpointing_enable()
        adapted = peft.get_peft_model(net, peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
        merged.append(train(adapted, torch.randint(100, (2, 16))).merge_and_unload())
    assert all(map(memkit.is_lazy, merged[0].transformer.h.parameters()))
    assert_same_module(*merged)


@pytest.mark.parametrize("weights_first", [False, True])
def test_lora_with_a_budget_for_activations_too(weights_first):
    check_lora_with_both_budgets(torch.device("cpu"), weights_first)


def wide():
    """With weights that are large enough to be mapped."""
    return network(600, 6)


def test_large_weights_that_are_read_again_and_again_are_mapped_and_lose_no_write(tmp_path):
    model, resident = saved_and_bound(wide, tmp_path)
    memkit.offload_weights(model, 4 * MiB)
    inputs = torch.randn(2, 600)
    for _ in range(5):
        before = bytes_read()
        assert_same(model(inputs), resident(inputs))
    assert bytes_read() - before < MiB
    assert_same_module(train(model, torch.eye(600)), train(resident, torch.eye(600)))


@pytest.mark.parametrize("build", [deep, wide])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_a_fork_each_process_has_its_own_weights(build):
    model, resident = both_ways(build)
    memkit.offload_weights(model, 2 * smallest_budget(model))

    def scale(factor):
        with torch.no_grad():
            for _ in range(3):
                for weight in (*model.parameters(), *resident.parameters()):
                    weight.mul_(factor)

    scale(2)
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)  # OpenMP's threads stayed with the parent.
            scale(3)
            assert_same_module(model, resident)
            os._exit(0)
        finally:
            os._exit(1)
    scale(5)
    assert os.waitpid(child, 0)[1] == 0
    assert_same_module(model, resident)


def test_a_full_disk_is_an_error_that_loses_no_write():
    run_python("""
        import pytest, resource
        from tests.support import assert_same_module, both_ways
        from tests.weights.models import network

        model, resident = both_ways(lambda: network(256, 6).requires_grad_(False))
        memkit.offload_weights(model, 300_000)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        model[0].weight.neg_(), resident[0].weight.neg_()
        with pytest.raises(RuntimeError, match="cannot write a temporary file in .*too large"):
            model(torch.eye(256))
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert_same_module(model, resident)
    """)


def test_threads_share_an_offloaded_model(tmp_path):
    model, resident = saved_and_bound(lambda: deep().eval(), tmp_path)
    memkit.offload_weights(model, 3 * LAYER)
    inputs = torch.randn(12, 4, 256).unbind()
    with ThreadPoolExecutor(3) as threads:
        for outputs in zip(threads.map(model, inputs), threads.map(resident, inputs), strict=True):
            assert_same(*outputs)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_can_use_the_model(tmp_path):
    model, resident = saved_and_bound(lambda: network(32, 8).eval().requires_grad_(False), tmp_path)
    memkit.offload_weights(model, 3 * 32 * 32 * 4)
    model(torch.eye(32)), model(torch.eye(32))
    [output] = torch.utils.data.DataLoader([torch.eye(32)], None, collate_fn=model, num_workers=1, timeout=60)
    assert_same(output, resident(torch.eye(32)))


def test_a_budget_above_the_models_size_leaves_nothing_in_the_way(tmp_path):
    model, resident = saved_and_bound(deep, tmp_path)
    handle = memkit.offload_weights(model, 10 * MiB)
    assert_same(model(torch.eye(256)), resident(torch.eye(256)))
    assert not memkit.is_lazy(model)
    handle.remove()
    assert_same_module(model, resident)


def test_mistakes_are_clear_errors_that_change_nothing():
    model = deep()
    resident, outputs = copy.deepcopy(model), model[0](torch.eye(256))
    with pytest.raises(RuntimeError, match="autograd graph"):
        memkit.offload_weights(model, 2 * LAYER)
    del outputs
    gc.collect()
    with pytest.raises(ValueError, match="prefetch"):
        memkit.offload_weights(model, 2 * LAYER, prefetch=-1)
    with pytest.raises(ValueError, match="not for meta"):
        memkit.offload_weights(model, 2 * LAYER, device="meta")
    assert not memkit.is_lazy(model)
    memkit.offload_weights(model, 2 * LAYER)
    with pytest.raises(RuntimeError, match="offloaded already"):
        memkit.offload_weights(model, 2 * LAYER)
    with pytest.raises(RuntimeError, match="cannot free an offloaded weight"):
        memkit.free(model)
    assert_same_module(model, resident)


def test_other_threads_go_on_while_one_waits_for_a_weight():
    run_python("""
        import threading, warnings

        def slow_sine(tensor):
            if threading.current_thread() is not threading.main_thread() and tensor.numel() > 1000:
                is_reading.set(), outcomes.append(has_gone_on.wait(20))
            return tensor

        is_reading, has_gone_on, outcomes = threading.Event(), threading.Event(), []
        warnings.simplefilter("ignore")
        library = torch.library.Library("aten", "IMPL")
        library.impl("sin_", slow_sine, "CPU")
        with memkit.lazy_alloc(), torch.no_grad():
            model = torch.nn.ParameterList(torch.rand(1 << 20) for _ in range(4)).requires_grad_(False)
            slow, quick = model[0].sin_(), model[1]
        memkit.offload_weights(model, "9MiB", prefetch=0)
        quick.sum()
        reader = threading.Thread(target=slow.sum)
        reader.start()
        assert is_reading.wait(20)
        quick.sum()
        has_gone_on.set(), reader.join()
        assert outcomes == [True]
    """)
