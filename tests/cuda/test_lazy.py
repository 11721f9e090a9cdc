import random

import pytest
import torch
from torch import nn

import torch_memkit as memkit
from tests.cuda.support import active_blocks, delay, holds
from tests.lazy.architectures import ARCHITECTURES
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


def both_ways_on_the_gpu(make):
    """Also checks that the GPU's generator ends up the same."""
    states = []

    def make_there():
        with torch.device("cuda"):
            made = make()
        states.append(torch.cuda.get_rng_state())
        return made

    lazy, eager = both_ways(make_there)
    assert torch.equal(*states)
    return lazy, eager


DRAWS = {
    "uniform": lambda: torch.empty(70, 9).uniform_(-1, 3),
    "randn": lambda: torch.randn(70, 9, dtype=torch.bfloat16),
    "randint": lambda: torch.randint(9, (300,)),
    "bernoulli": lambda: torch.empty(300).bernoulli_(0.3),
    "exponential": lambda: torch.empty(300, dtype=torch.float64).exponential_(),
    "with gaps": lambda: torch.zeros(70, 9)[3:, ::2].normal_(),
    "truncated": lambda: nn.init.trunc_normal_(torch.empty(70, 9)),
    "orthogonal": lambda: nn.init.orthogonal_(torch.empty(9, 70)),
    "own generator": lambda: torch.rand(300, generator=torch.Generator("cuda").manual_seed(5)),
    "scaled by a real tensor": lambda: torch.randn(70, 2).mul_(torch.tensor([2.0, 3.0])).add_(torch.tensor(1.5)),
}


@pytest.mark.parametrize("seed", range(3))
def test_random_numbers_have_eagers_bits_in_any_order_and_on_any_stream(seed):
    choices = random.Random(seed)
    names = choices.sample(list(DRAWS), len(DRAWS))
    lazy, eager = both_ways_on_the_gpu(lambda: {name: DRAWS[name]() for name in names})
    assert [name for name in names if not memkit.is_lazy(lazy[name])] == []
    torch.manual_seed(seed + 1)
    state = torch.cuda.get_rng_state()
    torch.cuda.synchronize()
    for name in choices.sample(names, len(names)):
        with torch.cuda.stream(choices.choice([torch.cuda.current_stream(), torch.cuda.Stream()])):
            assert_same(lazy[name], eager[name])
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_a_draw_raises_eagers_errors_on_its_own_line():
    with torch.device("cuda"), memkit.lazy_alloc():
        with pytest.raises(RuntimeError, match="std >= 0"):
            torch.empty(9).normal_(0, -1)
        with pytest.raises(RuntimeError, match="device type for generator"):
            torch.empty(9).uniform_(generator=torch.Generator("cpu"))


def test_a_real_operand_that_changes_later_does_not_change_the_result():
    scale = torch.tensor([2.0, 3.0], device="cuda")
    with memkit.lazy_alloc():
        scaled = torch.ones(4, 2, device="cuda") * scale
    scale.zero_()
    assert memkit.is_lazy(scaled) and scaled.tolist() == [[2, 3]] * 4


def test_building_layers_peaks_at_one_tensor_and_holds_nothing():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with torch.device("cuda"), memkit.lazy_alloc():
        model = nn.Sequential(*[nn.Linear(512, 512) for _ in range(8)])
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() - before == model[0].weight.nbytes


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures_hold_next_to_nothing_and_equal_eager(name):
    ARCHITECTURES[name]()  # The first call imports modules, and some draw random numbers as they load.
    lazy, eager = both_ways_on_the_gpu(ARCHITECTURES[name])
    # cuDNN gathers the weights of a recurrent layer into one buffer as the layer is built.
    layers = [layer for layer in lazy.modules() if not isinstance(layer, nn.RNNBase)]
    sizes = [(weight.numel(), memkit.is_lazy(weight)) for layer in layers for weight in layer.parameters(False)]
    assert sum(size for size, is_lazy in sizes if is_lazy) >= 0.9 * sum(size for size, _ in sizes)
    assert_same_module(lazy, eager)


@pytest.mark.parametrize("hold", [lambda model: memkit.fit(model, "6MiB"), lambda _: memkit.budget("6MiB")])
def test_a_model_that_was_built_there_trains_within_a_budget(hold):
    lazy, eager = both_ways_on_the_gpu(lambda: nn.Sequential(*[nn.Linear(512, 512) for _ in range(8)]))

    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            model(torch.ones(2, 512, device="cuda")).sum().backward()
            optimizer.step()

    train(eager)
    handle = hold(lazy)
    train(lazy)
    handle.remove()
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
