"""What must not move. Each graph has something to gain from the move that would break it."""

import functools
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

import torch_memkit as memkit
from tests.graph.operators import LOG, ops
from tests.graph.support import assert_same_tree, check, names, outcome, trace, waste


@pytest.fixture(autouse=True)
def fresh():
    LOG.clear()
    torch.manual_seed(1)


def call(function, *args):
    """Records a call of `function` in the symbolic trace, and leaves its body unseen."""
    proxy = next(arg for arg in args if isinstance(arg, fx.Proxy))
    return proxy.tracer.create_proxy("call_function", function, args, {})


def test_two_random_operators_keep_their_order():
    def program(x):
        late = torch.rand_like(x.repeat(500))
        return late, torch.randn_like(x.repeat(1000)).sum(), waste(x.repeat(32))

    check(trace(program), torch.randn(8))
    check(make_fx(program)(torch.randn(8)), torch.randn(8))


@pytest.mark.parametrize("settings", [lambda size: (0.5, size > 8), lambda size: ((size - 8) / 16, True)])
def test_a_dropout_that_draws_only_for_other_sizes_keeps_its_place(settings):
    def program(x):
        return F.dropout(x.repeat(1000), *settings(x.size(0))), torch.rand_like(waste(x.repeat(4)))

    module, x = trace(program), torch.randn(12)
    assert_same_tree(outcome(memkit.schedule(module, x[:8]), [x]), outcome(module, [x]))


def test_a_private_generator_is_not_advanced_and_its_draws_keep_their_order():
    def program(x, generator):
        late = x.repeat(500).uniform_(generator=generator)
        return late, x.clone().normal_(generator=generator).sum(), waste(x.repeat(8))

    check(trace(program), torch.randn(8), torch.Generator().manual_seed(3))


WRITES = {
    "method": lambda x, value: x.add_(value),
    "+=": lambda x, value: call(operator.iadd, x, value),
    "item": lambda x, value: call(operator.setitem, x, slice(4), value),
    "out": lambda x, value: torch.add(x, value, out=x),
    "data": lambda x, value: x.data.mul_(value),
    "detach": lambda x, value: x.detach().mul_(value),
    "split": lambda x, value: x.unsafe_split(2)[1].mul_(value),
    "foreach": lambda x, value: torch._foreach_add_([x], value),
    "set_": lambda x, value: x.new_empty(0).set_(x).add_(value),
    "custom": lambda x, value: ops.bump(x, value),
}


def read_then_write(write):
    def program(x):
        base = x + 1
        read = base[2:].repeat(1000)
        write(base, waste(x.repeat(4)).sum())
        return read, base

    return program


@pytest.mark.parametrize("name", WRITES)
def test_the_read_of_a_view_stays_before_a_write_to_its_base(name):
    check(trace(read_then_write(WRITES[name])), torch.randn(8))


@pytest.mark.parametrize("second", [lambda x: x, lambda x: x[:], lambda x: torch.from_numpy(x.numpy())])
def test_inputs_that_share_memory_are_one(second):
    def program(x, y):
        return x.repeat(1000), y.add_(waste(y.repeat(4)).sum())

    module, ours, theirs = trace(program), torch.ones(8), torch.ones(8)
    scheduled = memkit.schedule(module, ours, second(ours))
    assert_same_tree(scheduled(ours, second(ours)), module(theirs, second(theirs)))
    apart = names(memkit.schedule(module, ours, theirs))
    assert apart.index("add_") < apart.index("repeat")


def test_an_input_may_be_a_buffer():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("state", torch.randn(8))

        def forward(self, x):
            return x.repeat(1000), self.state.add_(waste(x.repeat(4)).sum())

    module = trace(Model())
    check(module, module.state[:])


def test_a_copy_that_is_a_view_for_other_inputs_counts_as_a_view():
    def program(x):
        flat = x.contiguous().float().reshape(-1)
        return x.repeat(1000, 1), flat.add_(waste(flat.repeat(4)).sum())

    scheduled = memkit.schedule(trace(program), torch.ones(4, 2).t().double())
    assert_same_tree(scheduled(torch.ones(2, 4)), program(torch.ones(2, 4)))


class Statistics(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        before = (self.norm.running_mean + x[0, :, 0]).repeat(4000)
        return before, self.norm(x.repeat(200, 1, 1)).sum(), waste(x.flatten())


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, functools.partial(nn.InstanceNorm1d, track_running_stats=True)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_running_statistics_are_written_although_no_schema_says_so(norm, mode):
    x = torch.randn(2, 4, 3)
    with torch.no_grad():
        modules = trace(Statistics(norm(4))), make_fx(Statistics(norm(4)))(x)
    for module in modules:
        with mode():
            check(module, x, improves=False)


def test_leaf_modules_that_draw_or_work_in_place_keep_their_order():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.drop, self.relu = nn.Dropout(), nn.ReLU(inplace=True)

        def forward(self, x):
            late = self.drop(x.repeat(1000))
            return late, self.drop(waste(self.relu(x).repeat(64)))

    check(trace(Model()), torch.randn(8))


def test_operators_with_side_effects_and_no_shared_tensor_keep_their_order_and_are_hoisted():
    def program(x, y):
        large = [y.repeat(100 + index) for index in range(3)]
        kept = x.repeat(200)
        ops.log(large[2], "a")
        ops.log(kept, "b")
        ops.log(large[1], "c")
        ops.log(large[0], "d")
        return kept

    scheduled = memkit.schedule(trace(program), torch.ones(8), torch.ones(8))
    assert LOG == []
    scheduled(torch.ones(8), torch.ones(8))
    assert LOG == ["a", "b", "c", "d"]
    assert scheduled.meta["peak_after"] == 4 * 8 * (200 + 101)


def test_a_custom_operator_may_draw_numbers():
    check(trace(lambda x: (torch.rand_like(x.repeat(1000)), ops.noisy(x.repeat(4000)))), torch.randn(8), improves=False)


def test_prints_keep_their_order(capsys):
    def program(x):
        kept = x.repeat(1000)
        call(print, "first", kept.size(0))
        call(print, "second", waste(x.repeat(4)).size(0))
        return kept

    scheduled = memkit.schedule(trace(program), torch.ones(8))
    assert scheduled.meta["peak_after"] < scheduled.meta["peak_before"]
    scheduled(torch.ones(8))
    assert capsys.readouterr().out == "first 8000\nsecond 4\n"


@pytest.mark.parametrize("assertion", [torch._assert, torch.ops.aten._assert_async.msg])
def test_nothing_that_an_assertion_protects_runs_before_it(assertion):
    def program(x, index):
        kept = x.repeat(1000)
        call(assertion, (index < kept.size(0) // 1000).all(), "too far")
        return kept, waste(x[index].repeat(32))

    scheduled = memkit.schedule(trace(program), torch.ones(8), torch.tensor([1]))
    assert scheduled.meta["peak_after"] < scheduled.meta["peak_before"]
    with pytest.raises((AssertionError, RuntimeError), match="too far"):
        scheduled(torch.ones(8), torch.tensor([9]))


def test_a_failed_assertion_finds_the_earlier_writes_made():
    def program(x, state):
        kept = x.repeat(1000)
        state.add_(kept[:8])
        call(torch._assert, x.repeat(4000).sum() < 0, "positive")
        return kept

    state = torch.zeros(8)
    with pytest.raises(AssertionError, match="positive"):
        memkit.schedule(trace(program), torch.ones(8), state)(torch.ones(8), state)
    assert torch.equal(state, torch.ones(8))


def unknown(x):
    LOG.append("ran")
    return x.add_(1)


@functools.wraps(F.relu)
def disguised(x):
    return unknown(x)


class UserLeaf(nn.Module):
    def forward(self, x):
        return unknown(x)


class Between(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.middle = middle

    def forward(self, x):
        before = waste(x), x.repeat(50)
        middle = self.middle(x) if isinstance(self.middle, nn.Module) else call(self.middle, x)
        return before, middle, waste(x)


def hooked_leaf():
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, args, output: unknown(output))
    return layer


@pytest.mark.parametrize("middle", [unknown, ops.logged.default, UserLeaf(), hooked_leaf()], ids=range(4))
def test_unknown_code_is_not_run_and_stays_where_it_is(middle):
    module = trace(Between(middle), UserLeaf)
    scheduled = memkit.schedule(module, torch.randn(8))
    assert LOG == []
    (fixed,) = scheduled.meta["fixed_nodes"]
    place = names(module).index(fixed)
    assert sorted(names(scheduled)[: place + 1]) == sorted(names(module)[: place + 1])
    assert names(scheduled)[place] == fixed
    check(module, torch.randn(8))


def test_a_wrapper_with_the_name_of_a_torch_function_is_not_run():
    memkit.schedule(trace(Between(disguised)), torch.randn(8))
    assert LOG == []


def remember(x):
    LOG.append(x)


def recall(_):
    return LOG.pop()


def recall_into(parts):
    parts[0] = LOG.pop()


def test_the_result_of_unknown_code_may_be_any_tensor():
    def program(x, y):
        call(remember, y)
        alias = call(recall, x)
        return y.repeat(1000), alias.add_(waste(x.repeat(4)).sum())

    module = trace(program)
    check(module, torch.randn(8), torch.randn(8), improves=False)
    next(node for node in module.graph.nodes if node.target is recall).meta["val"] = torch.empty(8)
    assert check(module, torch.randn(8), torch.randn(8)).meta["fixed_nodes"] == ["remember", "recall"]


@torch.no_grad()
def test_a_graph_with_weights_is_still_scheduled_after_unknown_code():
    def program(x, weight):
        call(unknown, x)
        return waste(x * weight)

    check(trace(program), torch.randn(8), nn.Parameter(torch.randn(8)))


def test_a_list_that_the_graph_changes_is_not_trusted():
    def program(x, y):
        parts = call(list, (x + 1).split(4))
        call(remember, y)
        call(recall_into, parts)
        return y.repeat(1000), parts[0].add_(waste(x.repeat(4)).sum())

    check(trace(program), torch.randn(8), torch.randn(8), improves=False)


def fan_out(x):
    # Reducing the larger branches first would be best, and would sum the gradients in another order.
    branches = [(x * 1.1**index).repeat(2**index) for index in range(6)]
    return [branch[:40] + 1 for branch in branches]


def test_gradients_are_summed_in_the_same_order():
    module = trace(fan_out)
    check(module, torch.randn(64, requires_grad=True))
    free = [name for name in names(memkit.schedule(module, torch.randn(64))) if name.startswith("mul")]
    assert free != sorted(free)


def test_gradient_hooks_run_in_the_same_order():
    module = trace(lambda x, y: (x.repeat(1000), waste(y.repeat(4))))
    inputs = [torch.ones(8, requires_grad=True) for _ in range(2)]
    for label, tensor in zip("xy", inputs, strict=True):
        tensor.register_hook(lambda _, label=label: LOG.append(label))
    for version in (module, memkit.schedule(module, *inputs)):
        sum(output.sum() for output in version(*inputs)).backward()
    assert LOG == ["y", "x", "y", "x"]


def test_nothing_crosses_a_switch_of_grad_mode_or_autocast():
    def program(x, weight):
        outside = x.repeat(200, 1) @ weight
        with torch.no_grad(), torch.autocast("cpu"):
            inside = waste((x @ weight).flatten())
        return outside, inside, waste((x @ weight).flatten())

    inputs = torch.randn(4, 4), torch.randn(4, 4, requires_grad=True)
    module = make_fx(program, pre_dispatch=True)(*inputs)
    assert len(check(module, *inputs).meta["fixed_nodes"]) == 4


def test_a_graph_that_leaves_a_switch_on_changes_no_mode_of_the_caller():
    graph = fx.Graph()
    graph.call_function(torch._C._set_grad_enabled, (False,))
    graph.call_function(torch.amp._enter_autocast, ("cpu",))
    graph.output(None)
    memkit.schedule(fx.GraphModule({}, graph))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
