"""The sources of graphs, the module that comes back, and bad input."""

import copy
import io
import warnings
from collections import namedtuple

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

import torch_memkit as memkit
from tests.graph.support import assert_same_tree, check, measured_peak, names, outcome, trace, waste
from tests.support import assert_same_module, run_python

falls_back = pytest.warns(UserWarning, match="running the traced order")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


class Observed(nn.Module):
    """Records the range of every activation, at the end."""

    def __init__(self, depth=6):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(depth))
        self.drop = nn.Dropout()
        self.register_buffer("ranges", torch.zeros(depth, 2))

    def forward(self, x):
        activations = []
        for layer in self.layers:
            x = self.drop(layer(x).tanh())
            activations.append(x.detach())
        for index, seen in enumerate(activations):
            self.ranges[index].copy_(torch.stack([seen.amin(), seen.amax()]))
        return x.sum(1)


TRACERS = {
    "symbolic_trace": lambda model, x: fx.symbolic_trace(model),
    "make_fx": lambda model, x: make_fx(model)(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "decomposed": lambda model, x: torch.export.export(model, (x,)).run_decompositions().module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
@torch.no_grad()
def test_the_measured_peak_falls_as_predicted(tracer):
    x = torch.randn(512, 32)
    module = TRACERS[tracer](Observed().eval(), x)
    scheduled = check(module, x)
    before, after = measured_peak(module, x), measured_peak(scheduled, x)
    assert after < before / 2
    assert (scheduled.meta["peak_before"], scheduled.meta["peak_after"]) == pytest.approx((before, after), rel=0.01)


def test_tensors_saved_for_backward_count():
    module, x = trace(Observed()), torch.randn(512, 32)
    scheduled = check(module, x, improves=False)
    assert scheduled.meta["peak_after"] == pytest.approx(measured_peak(scheduled, x), rel=0.01)


def test_a_module_scheduled_with_autograd_on_also_gains_with_it_off():
    module, x = trace(Observed().eval()), torch.randn(512, 32)
    scheduled = memkit.schedule(module, x)
    with torch.no_grad():
        assert measured_peak(scheduled, x) < measured_peak(module, x) / 2


def test_a_view_costs_nothing_and_keeps_its_base_alive():
    module = trace(lambda x: x.repeat(100)[:1].expand(1000).view(10, 100).sum(0))
    assert memkit.schedule(module, torch.ones(8)).meta["peak_after"] == 4 * (800 + 100)


def test_a_training_step_updates_each_weight_as_its_gradient_arrives():
    model, x = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(8))), torch.randn(2, 64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        model(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    module = make_fx(step)(x)
    scheduled = memkit.schedule(module, x)
    with torch.no_grad():
        assert measured_peak(scheduled, x) < measured_peak(module, x) / 4
        check(module, x)


@torch.no_grad()
def test_the_argument_is_left_alone_and_its_weights_are_shared():
    module, x = trace(Observed()), torch.randn(8, 32)
    module.unused = nn.Parameter(torch.ones(1))
    before, code, versions = copy.deepcopy(module), module.code, [t._version for t in module.state_dict().values()]
    scheduled = memkit.schedule(module, x)
    assert isinstance(scheduled, fx.GraphModule) and names(scheduled) != names(module)
    assert (module.code, names(module), module.meta) == (code, names(before), {})
    assert module.graph.owning_module is module
    assert_same_module(module, before)
    assert [tensor._version for tensor in module.state_dict().values()] == versions
    assert list(map(id, scheduled.parameters())) == list(map(id, module.parameters()))


Pair = namedtuple("Pair", "left right")


class Nested(nn.Module):
    def forward(self, batch, *, scale):
        return {"sums": waste(batch["x"][0] * scale + batch["x"][1]), "none": None}


def test_an_exported_program_keeps_its_nested_and_keyword_inputs():
    batch, scale = {"x": [torch.randn(8), torch.randn(8)]}, torch.randn(8)
    scheduled = memkit.schedule(torch.export.export(Nested(), (batch,), {"scale": scale}), batch, scale)
    assert scheduled.meta["peak_after"] < scheduled.meta["peak_before"]
    assert_same_tree(scheduled(batch, scale=scale), Nested()(batch, scale=scale))
    with pytest.raises((AssertionError, RuntimeError), match="8"):
        scheduled(batch, scale=torch.randn(1))


def test_containers_defaults_and_star_arguments_are_bound():
    check(trace(lambda pair, scale=2: waste(pair.left * scale + pair.right["x"])), Pair(torch.randn(8), {"x": 3}))
    check(trace(lambda *tensors: waste(tensors[0] + tensors[1])), torch.randn(8), torch.randn(8))


class Dynamic(nn.Module):
    def forward(self, x):
        chosen = x[x > 0]
        branch = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
        return waste(chosen), waste(branch), x * x.max().item()


def test_data_dependent_shapes_items_and_higher_order_operators():
    program = torch.export.export(Dynamic(), (torch.randn(8),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    scheduled = check(program.module(), torch.randn(8))
    assert scheduled.meta["fixed_nodes"] == ["cond"]
    for x in (torch.randn(5), -torch.rand(9)):
        assert_same_tree(scheduled(x), Dynamic()(x))


@pytest.mark.parametrize("make", [lambda: nn.LSTM(8, 8), lambda: nn.TransformerEncoderLayer(8, 2, 16)])
def test_layers_with_children_and_private_state_are_analysed(make):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = make()

        def forward(self, x):
            return waste(self.layer(x)[0].flatten())

    assert check(trace(Model()), torch.randn(3, 2, 8)).meta["fixed_nodes"] == []


def test_sparse_inputs_take_the_plain_path():
    module, sparse = trace(lambda s, x: (torch.sparse.mm(s, x[:, None]), waste(x))), torch.eye(8).to_sparse()
    scheduled = memkit.schedule(module, sparse, torch.ones(8))
    assert_same_tree(scheduled(sparse, torch.ones(8)), module(sparse, torch.ones(8)))


@torch.no_grad()
def test_lazy_weights_stay_lazy():
    with memkit.lazy_alloc():
        model = Observed()
    memkit.schedule(trace(model), torch.randn(8, 32))
    assert all(memkit.is_lazy(weight) for weight in model.parameters())


class Order(nn.Module):
    """Its best order is wrong if the inputs are one tensor, if dropout draws, or if gradients flow."""

    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout()

    def forward(self, x, y):
        return self.drop(x.repeat(1000)), self.drop(waste(y.add_(1).repeat(4)))


def same_outcome(ours, theirs, make_inputs):
    assert_same_tree(outcome(ours, make_inputs()), outcome(theirs, make_inputs()))


def pickled(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def recompiled(module):
    module.recompile()
    return module


def rescheduled(module):
    return memkit.schedule(module, torch.ones(8), torch.ones(8))


@pytest.mark.parametrize(
    "transform", [lambda module: module, copy.copy, copy.deepcopy, pickled, recompiled, rescheduled]
)
def test_a_call_that_the_order_was_not_made_for_takes_the_traced_order(transform):
    module = fx.symbolic_trace(Order()).eval()
    scheduled = transform(rescheduled(module))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        same_outcome(scheduled, module, lambda: [torch.ones(5).double(), torch.ones(3)])
    with falls_back:
        same_outcome(scheduled, module, lambda: [torch.ones(8)] * 2)
    with falls_back:
        same_outcome(scheduled, module, lambda: [torch.ones(8, requires_grad=True), torch.ones(8)])
    with falls_back:
        same_outcome(scheduled.train(), module.train(), lambda: [torch.ones(8), torch.ones(8)])


def test_a_hook_added_later_sees_the_traced_order():
    module, sizes = fx.symbolic_trace(Order()).eval(), []
    scheduled = rescheduled(module)
    scheduled.drop.register_forward_hook(lambda _, args, output: sizes.append(len(output)))
    with falls_back:
        scheduled(torch.ones(8), torch.ones(8))
    assert sizes == [8000, 4]


def test_an_edited_graph_is_run_as_edited():
    scheduled = memkit.schedule(trace(waste), torch.ones(8))
    scheduled.graph.output_node().args = (7,)
    assert recompiled(scheduled)(torch.ones(8, requires_grad=True)) == 7


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_under_torch_compile_equals_eager(dynamic):
    torch.compiler.reset()
    model = nn.Sequential(Observed(3), nn.Unflatten(0, (-1, 2)), nn.BatchNorm1d(2))
    eager, compiled = copy.deepcopy(model), torch.compile(model, backend="memkit", dynamic=dynamic, fullgraph=True)
    for size in (8, 12) if dynamic else (8,):
        x = torch.randn(size, 32)
        assert_same_tree(outcome(compiled, [x]), outcome(eager, [x]))
        assert_same_module(model, eager)


@pytest.mark.filterwarnings("error:running the traced order")
@torch.no_grad()
def test_torch_compile_lowers_the_peak_for_every_batch_size():
    torch.compiler.reset()
    model = Observed().eval()
    compiled = torch.compile(model, backend="memkit", dynamic=True)
    compiled(torch.randn(256, 32))
    x = torch.randn(512, 32)
    assert measured_peak(compiled, x) < measured_peak(model, x) / 2


def test_bad_input_is_an_error_that_names_the_cause():
    module = trace(lambda x, y: x @ y)
    with pytest.raises(TypeError, match=r"GraphModule or an ExportedProgram, not Linear"):
        memkit.schedule(nn.Linear(2, 2), torch.ones(2))
    with pytest.raises(TypeError, match=r"do not fit forward\(x, y\).*missing 1 required"):
        memkit.schedule(module, torch.ones(2))
    with pytest.raises(ValueError, match=r"does not run on the example inputs. Node 'matmul'"):
        memkit.schedule(module, torch.ones(2, 3), torch.ones(4, 5))
    with pytest.raises(ValueError, match=r"Node 'matmul'.*device"):
        memkit.schedule(module, torch.ones(2), torch.ones(2, device="meta"))
    with pytest.raises(ValueError, match=r"Node 'layers_0'.*tuple"):
        memkit.schedule(trace(Observed()), (torch.ones(2, 32),))
    with pytest.raises(TypeError, match=r"'x_1' was traced as a tensor, but its example is a str"):
        memkit.schedule(make_fx(waste)(torch.ones(2)), "x")
    x, _, product, _ = module.graph.nodes
    product.append(x)
    with pytest.raises(ValueError, match=r"not valid.*used before it has been defined"):
        memkit.schedule(module, torch.ones(2), torch.ones(2))


def test_a_graph_with_nothing_to_run():
    assert memkit.schedule(trace(lambda x: x), torch.ones(2)).meta["peak_after"] == 0


def test_importing_loads_no_compiler():
    run_python("import sys; assert not {'torch._dynamo', 'sympy', 'functorch'} & set(sys.modules)")
