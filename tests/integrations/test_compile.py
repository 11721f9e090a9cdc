import pytest
import torch
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend

import torch_memkit as memkit
from tests.integrations.support import BUDGET, TOOLS, WIDTH, check, network, train
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:fit cannot plan")


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.parametrize("by_layers", [False, True], ids=["whole", "layers"])
@pytest.mark.parametrize("tool", TOOLS)
def test_training_holds_and_compiles_no_more_often(tool, by_layers, backend):
    counters = []

    def program(hold):
        torch.compiler.reset()
        counters.append(CompileCounterWithBackend(backend))
        model = hold(network(depth=10))
        for part in model if by_layers else [model]:
            part.forward = torch.compile(part.forward, backend=counters[-1])
        return train(model)

    check(tool, program)
    assert counters[0].frame_count == counters[1].frame_count > 0


def test_a_model_that_was_compiled_and_run_first_can_be_fitted():
    def program(hold):
        torch.compiler.reset()
        model = network(depth=10)
        for layer in model:
            layer.forward = torch.compile(layer.forward)
        train(model, steps=1)
        return train(hold(model))

    check("fit", program)


def test_a_guard_tells_no_cell_from_a_plain_tensor_and_still_sees_other_changes():
    counter = CompileCounter()
    double = torch.compile(lambda x: x * 2, backend=counter, dynamic=False)
    plain = torch.ones(WIDTH, WIDTH)
    with memkit.budget(BUDGET):
        cell = plain + 1
        assert memkit.is_lazy(cell) and not memkit.is_lazy(plain)
        assert_same(double(plain), plain * 2), assert_same(double(cell), cell * 2)
        assert counter.frame_count == 1
        for count, other in enumerate([cell.T, cell[1:], cell.double(), cell.clone().requires_grad_()], 2):
            assert_same(double(other), other * 2)
            assert counter.frame_count == count
        assert_same(double(torch._neg_view(cell)), cell * -2)
        assert counter.frame_count == 6


def test_a_write_by_a_generated_kernel_survives_eviction():
    @torch.compile
    def bump(x):
        x.mul_(2).add_(1)

    with memkit.budget(BUDGET):
        tensors = [torch.full((WIDTH, WIDTH), float(index)) for index in range(20)]
        for tensor in tensors * 2:
            bump(tensor)
        assert [tensor.mean().item() for tensor in tensors] == [4 * index + 3 for index in range(20)]


def test_layers_of_many_classes_are_each_compiled_as_without_a_budget():
    kinds = [type(f"Layer{index}", (torch.nn.Sequential,), {}) for index in range(10)]
    for index, kind in enumerate(kinds):
        kind.forward = eval(f"lambda self, x: self[0](x) + {index}")
    counters = []

    def program(hold):
        torch.compiler.reset()
        counters.append(CompileCounter())
        model = hold(torch.nn.Sequential(*(kind(torch.nn.Linear(WIDTH, WIDTH)) for kind in kinds)))
        for layer in model:
            layer.compile(backend=counters[-1])
        return train(model)

    check("fit", program)
    assert counters[0].frame_count == counters[1].frame_count == len(kinds)
