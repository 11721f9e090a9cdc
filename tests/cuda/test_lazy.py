import pytest
import torch
from torch import nn

import torch_memkit as memkit
from tests.cuda.support import active_blocks, delay, holds
from tests.support import MiB, assert_same, assert_same_module, both_ways, run_python


def network():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(30, 30)).to(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_materialize_on_a_device_equals_eager_then_to(dtype):
    lazy, eager = both_ways(network)
    weight = lazy[0].weight
    delay(torch.cuda.current_stream())
    memkit.materialize(lazy, device="cuda", dtype=dtype)
    assert weight is lazy[0].weight and not memkit.is_lazy(lazy) and active_blocks() == 0
    assert_same_module(lazy, eager.to("cuda", dtype))


def test_materialize_on_a_device_never_holds_the_model_on_the_host():
    run_python("""
        with memkit.lazy_alloc():
            model = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024, bias=False) for _ in range(16)])
        sources = [weight.detach() for weight in model.parameters()]
        torch.cuda._sleep(1_000_000_000)
        memkit.materialize(model, device="cuda", dtype=torch.bfloat16)
        pinned = memkit.pinned.stats()["active_bytes.peak"]
        assert model[0].weight.nbytes <= pinned <= 2 * model[0].weight.nbytes
        assert all(map(memkit.is_lazy, sources))
    """)


def test_running_out_of_device_memory_leaves_the_rest_lazy_and_usable():
    lazy, eager = both_ways(lambda: nn.Sequential(*[nn.Linear(2048, 2048, bias=False) for _ in range(4)]))
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 40 * MiB) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            memkit.materialize(lazy, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert [(layer.weight.is_cuda, memkit.is_lazy(layer)) for layer in lazy] == [(True, False)] * 2 + [
        (False, True)
    ] * 2
    assert_same_module(memkit.materialize(lazy, device="cuda"), eager.cuda())


def test_device_tensors_are_born_late_too():
    def make():
        return [torch.ones(9, 9, device="cuda").mul_(3), torch.arange(9, device="cuda"), *network().cuda().parameters()]

    lazy, eager = both_ways(make)
    assert all(map(memkit.is_lazy, lazy))
    for ours, theirs in zip(lazy, eager, strict=True):
        assert_same(ours, theirs)


def test_random_numbers_on_a_device_are_drawn_at_once():
    lazy, eager = both_ways(lambda: nn.Linear(9, 9, device="cuda"))
    assert not memkit.is_lazy(lazy)
    assert_same_module(lazy, eager)


def test_a_first_touch_on_a_side_stream_is_ordered_before_later_readers():
    with memkit.lazy_alloc():
        tensor = torch.full((1024,), 61.0).cuda()
    with torch.cuda.stream(delay(torch.cuda.Stream())):
        tensor.data_ptr()
    assert (tensor.cpu() == 61).all()
    assert memkit.allocation_stream(tensor) == torch.cuda.default_stream()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_first_touch_during_graph_capture_raises():
    with memkit.lazy_alloc():
        tensor = torch.ones(9, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="during graph capture"):
        tensor + 1
    assert holds(tensor, 1)


@pytest.mark.parametrize(
    "move",
    [
        lambda model: memkit.materialize(list(model.parameters()), device="cuda"),
        lambda model: memkit.offload_weights(model, "1GiB", device="cuda"),
    ],
    ids=["materialize", "offload_weights"],
)
def test_gradients_move_with_their_weights(move):
    model, expected = both_ways(lambda: nn.Linear(9, 9))
    for each in (model, expected):
        each(torch.ones(9)).sum().backward()
    move(model)
    assert_same(model.weight.grad, expected.cuda().weight.grad)
