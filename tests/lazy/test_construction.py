import copy

import pytest
import torch
from torch import nn

import torch_memkit as memkit
from tests.support import assert_same, assert_same_module, both_ways

FACTORIES = {
    "zeros": lambda: torch.zeros(3, 4),
    "ones_int": lambda: torch.ones(5, dtype=torch.int16),
    "full": lambda: torch.full((2, 3), 1.5),
    "full_nan": lambda: torch.full((33,), float("nan"), dtype=torch.bfloat16),
    "scalar": lambda: torch.randn(()),
    "rand": lambda: torch.rand(7, 9),
    "randn_tiny": lambda: torch.randn(5),
    "randn_ragged": lambda: torch.randn(1003, dtype=torch.float64),
    "randn_half": lambda: torch.randn(1003, dtype=torch.bfloat16),
    "randn_complex": lambda: torch.randn(40, dtype=torch.complex64),
    "randint": lambda: torch.randint(0, 2**40, (50,)),
    "normal": lambda: torch.normal(1.0, 2.0, (8, 8)),
    "arange": lambda: torch.arange(10),
    "arange_float": lambda: torch.arange(0.5, 100, 0.37),
    "linspace": lambda: torch.linspace(0, 1, 77),
    "logspace": lambda: torch.logspace(0, 2, 9, dtype=torch.float64),
    "eye": lambda: torch.eye(5),
    "eye_wide": lambda: torch.eye(2, 7),
    "like_real": lambda: torch.randn_like(torch.tensor([[1.0, 2.0], [3.0, 4.0]]).t()),
    "new_ones": lambda: torch.empty(2).new_ones(3, 3),
    "channels_last": lambda: torch.empty(2, 3, 4, 5, memory_format=torch.channels_last).normal_(),
    "strided": lambda: torch.empty_strided((3, 4), (1, 5)).uniform_(),
    "requires_grad": lambda: torch.randn(20, requires_grad=True),
    "own_generator": lambda: torch.randn(99, generator=torch.Generator().manual_seed(5)),
    "scaled": lambda: torch.randn(40, 40) * 0.02,
    "mask": lambda: torch.tril(torch.ones(9, 9, dtype=torch.bool)).view(1, 1, 9, 9),
    "inverse_frequencies": lambda: 1.0 / 10000 ** (torch.arange(0, 64, 2).float() / 64),
    "concatenated": lambda: torch.cat([torch.zeros(3, 20), torch.randn(2, 20)]),
    "cast_with_grad": lambda: nn.Parameter(torch.randn(30)).half(),
}

INITIALIZERS = {
    "uniform": nn.init.uniform_,
    "normal": nn.init.normal_,
    "trunc_normal": nn.init.trunc_normal_,
    "trunc_normal_narrow": lambda t: nn.init.trunc_normal_(t, a=1.0, b=1.5),
    "constant": lambda t: nn.init.constant_(t, 0.3),
    "xavier": nn.init.xavier_normal_,
    "kaiming": nn.init.kaiming_uniform_,
    "orthogonal": nn.init.orthogonal_,
    "eye": nn.init.eye_,
    "dirac": lambda t: nn.init.dirac_(t.view(6, 8, 20)),
    "sparse": lambda t: nn.init.sparse_(t, 0.1),
    "bernoulli": lambda t: t.bernoulli_(0.3),
    "exponential": lambda t: t.exponential_(),
    "by_inverse_cdf": lambda t: t.uniform_(-0.9, 0.9).erfinv_().mul_(1.4).add_(0.1).clamp_(-2, 2),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_factories_stay_lazy_and_equal_eager(name):
    lazy, eager = both_ways(FACTORIES[name])
    assert type(lazy) is torch.Tensor
    assert memkit.is_lazy(lazy)
    assert_same(memkit.materialize(lazy), eager)
    assert not memkit.is_lazy(lazy)


@pytest.mark.parametrize("name", INITIALIZERS)
def test_initializers_stay_lazy_and_equal_eager(name):
    def make():
        weight = nn.Parameter(torch.empty(24, 40))
        with torch.no_grad():
            INITIALIZERS[name](weight)
        return weight

    lazy, eager = both_ways(make)
    assert memkit.is_lazy(lazy)
    assert lazy._version == eager._version
    assert_same(lazy, eager)


def test_a_tensor_larger_than_memory_costs_nothing():
    with memkit.lazy_alloc():
        huge = [torch.randn(10**6, 10**6).half(), torch.eye(10**6), torch.arange(10**12)]
    assert all(map(memkit.is_lazy, huge))


def test_unsaved_buffers_equal_eager_after_loading():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=64, intermediate_size=96, num_hidden_layers=1, num_attention_heads=2, vocab_size=99
    )
    lazy, eager = both_ways(lambda: LlamaForCausalLM(config))
    assert set(dict(eager.named_buffers())) - set(eager.state_dict())
    lazy.load_state_dict(eager.state_dict())
    assert_same_module(lazy, eager)


def test_a_tied_parameter_is_still_one_after_loading_and_a_move():
    def make():
        model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
        model[1].weight = model[0].weight
        return model

    lazy, eager = both_ways(make)
    assert memkit.is_lazy(lazy[1].weight)
    lazy.load_state_dict(eager.state_dict())
    memkit.materialize(lazy, dtype=torch.float64)
    assert lazy[0].weight is lazy[1].weight
    assert_same_module(lazy, eager.double())


def test_reading_items_inside_the_block_leaves_the_weights_lazy():
    lazy, eager = both_ways(lambda: (nn.Linear(8, 8), [x.item() for x in torch.linspace(0, 0.1, 12)], nn.Linear(8, 8)))
    assert lazy[1] == eager[1]
    assert all(memkit.is_lazy(weight) for layer in lazy[::2] for weight in layer.parameters())


def test_a_parameter_missing_from_the_checkpoint_has_its_eager_value():
    class Gated(nn.Linear):
        def __init__(self):
            super().__init__(8, 8)
            self.gate = nn.Parameter(torch.randn(8, 8))

    lazy, eager = both_ways(Gated)
    checkpoint = nn.Linear(8, 8).state_dict()
    for model in (lazy, eager):
        assert model.load_state_dict(checkpoint, strict=False).missing_keys == ["gate"]
    assert memkit.is_lazy(lazy.gate) and not memkit.is_lazy(lazy.weight)
    assert_same_module(lazy, eager)


def test_half_inside_the_block_stays_lazy():
    lazy, eager = both_ways(lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).half())
    assert all(map(memkit.is_lazy, lazy.parameters()))
    assert_same_module(lazy, eager)


def test_writes_through_data_and_views_are_kept():
    def make():
        layer = nn.Linear(20, 6)
        layer.weight.data.normal_(0, 0.02)
        layer.weight.data[2].zero_()
        layer.weight.data[:, 3] = 7
        layer.bias.data = torch.ones(6) * 3
        return layer

    lazy, eager = both_ways(make)
    assert memkit.is_lazy(lazy.weight) and memkit.is_lazy(lazy.bias)
    assert_same_module(lazy, eager)


def test_the_next_random_number_is_eagers():
    torch.manual_seed(3)
    nn.Linear(1500, 1500)
    expected = torch.rand(1)
    torch.manual_seed(3)
    with memkit.lazy_alloc():
        nn.Linear(1500, 1500)
    assert_same(torch.rand(1), expected)


def test_legacy_constructors_and_new_tensor_work():
    def make():
        legacy = torch.Tensor(4, 4).uniform_()
        return [legacy, legacy.new_tensor([1, 2]), legacy.new(2, 2).zero_(), torch.LongTensor([1, 2])]

    lazy, eager = both_ways(make)
    assert memkit.is_lazy(lazy[0])
    assert_same(lazy[0].new_tensor([3]), torch.tensor([3.0]))
    for ours, theirs in zip(lazy, eager, strict=True):
        assert_same(ours, theirs)


MISTAKES = {
    "copy_of_wrong_shape": lambda t: t.copy_(torch.ones(3, 3)),
    "copy_that_would_grow": lambda t: t.copy_(torch.ones(2, 4, 5)),
    "negative_deviation": lambda t: t.normal_(0, -1),
    "empty_interval": lambda t: t.uniform_(1, 0),
    "fill_overflows": lambda t: t.view(torch.int8).fill_(1000),
    "fraction_into_integers": lambda t: t.view(torch.int32).mul_(0.5),
    "normal_integers": lambda t: t.view(torch.int32).normal_(),
    "broadcast_target": lambda t: t[0].expand(3, 5).add_(1),
    "partial_overlap": lambda t: t.view(-1)[1:].copy_(t.view(-1)[:-1]),
    "would_resize_itself": lambda t: t[0, :1].addr_(torch.ones(3), torch.ones(3)),
    "bad_view": lambda t: t.view(3, 7),
    "index_out_of_range": lambda t: t.index_put_((torch.tensor([9]),), torch.tensor(1.0)),
    "leaf_with_grad": lambda t: t.detach().requires_grad_().zero_(),
    "negative_size": lambda t: t.new_empty(-1),
    "zero_step": lambda t: torch.arange(0, 5, 0),
}


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises_eagers_error_and_loses_nothing(name, inside):
    def attempt(tensor):
        with pytest.raises((RuntimeError, IndexError)) as error:
            MISTAKES[name](tensor)
        return error.type, str(error.value)

    lazy, eager = both_ways(lambda: torch.randn(4, 5))
    assert (memkit.lazy_alloc()(attempt) if inside else attempt)(lazy) == attempt(eager)
    assert_same(lazy, eager)


def test_work_that_is_overwritten_whole_is_never_done():
    def operators_while(action):
        with torch.profiler.profile() as profile:
            action()
        return {event.name for event in profile.events()}

    with memkit.lazy_alloc():
        loaded, read = nn.Embedding(50, 50), nn.Embedding(50, 50)
    assert "aten::normal_" in operators_while(read.weight.data_ptr)
    assert "aten::normal_" not in operators_while(lambda: loaded.load_state_dict(read.state_dict()))
    assert not memkit.is_lazy(loaded)
    assert_same_module(loaded, read)


def test_an_operator_with_no_rule_runs_for_real():
    lazy, eager = both_ways(lambda: [base := torch.randn(9, 9), torch.linalg.svdvals(base), base.cumsum_(0).clone()])
    for ours, theirs in zip(lazy, eager, strict=True):
        assert_same(ours, theirs)


def test_training_inside_the_block_equals_eager():
    def train():
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(16, 2))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            model(torch.randn(5, 3, 4, 4)).square().sum().backward()
            optimizer.step()
        return model

    assert_same_module(*both_ways(train))


def test_copies_of_a_layer_stay_lazy_and_independent():
    lazy, eager = both_ways(lambda: [layer := nn.Linear(9, 9), copy.deepcopy(layer)])
    assert memkit.is_lazy(lazy[1].weight)
    lazy[0].weight.data.add_(1)
    assert_same_module(lazy[1], eager[1])


def test_uninitialized_modules_are_left_alone():
    lazy, eager = both_ways(lambda: nn.Sequential(nn.Linear(3, 3), nn.LazyLinear(2)))
    memkit.materialize(lazy)
    assert not memkit.is_lazy(lazy)
    assert_same_module(lazy[0], eager[0])


def test_other_devices_and_layouts_take_the_plain_path():
    with memkit.lazy_alloc():
        weight = torch.randn(20)
        meta = [torch.empty(3, device="meta"), weight.to("meta")]
        sparse = torch.eye(3).to_sparse()
    assert all(tensor.is_meta and not memkit.is_lazy(tensor) for tensor in meta)
    assert memkit.is_lazy(weight)
    assert_same(sparse.to_dense(), torch.eye(3))
