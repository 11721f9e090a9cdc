"""Kernels of other libraries, which take addresses."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import torch_memkit as memkit
from tests.integrations.support import BUDGET, TOOLS, WEIGHT, WIDTH, check, network, train
from tests.pool.programs import digest
from tests.support import ROOT, MiB, run_python
from torch_memkit._compat import integrations

library = torch.library.Library("memkit_tests_kernels", "DEF")
kept = []


def by_address(tensor):
    assert tensor.is_contiguous()
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))


def define(schema, kernel):
    library.impl(library.define(schema), kernel, "CPU")
    return getattr(torch.ops.memkit_tests_kernels, schema.partition("(")[0])


@torch.library.custom_op("memkit_tests_kernels::doubled", mutates_args=())
def doubled(weight: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(weight)
    np.multiply(by_address(weight), 2, out=by_address(result))
    return result


doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda _, gradient: doubled(gradient.contiguous()))
bump_unannounced = define("bump(Tensor x) -> Tensor", lambda x: torch.tensor(by_address(x).__iadd__(1)[0]))
keep_array = define("keep_array(Tensor x) -> Tensor", lambda x: kept.append(x.numpy()) or x.sum())
register = define("register_buffer(Tensor x) -> ()", lambda x: kept.append(by_address(x)))


class Doubling(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, doubled(self.weight), self.bias).tanh()


def crowd():
    """Pushes out all that can leave."""
    return [torch.ones(WIDTH, WIDTH) for _ in range(2 * BUDGET // WEIGHT)]


@pytest.mark.parametrize("tool", TOOLS)
def test_an_address_that_a_custom_operator_takes_ends_with_it(tool):
    check(tool, lambda hold: train(hold(network(lambda: Doubling(WIDTH, WIDTH)))))


def test_an_operator_that_only_reads_leaves_its_operand_clean():
    with memkit.budget(BUDGET) as handle:
        tensors = crowd()
        for _ in range(2):
            before = handle._current().written
            assert [doubled(tensor).sum().item() for tensor in tensors] == [2 * WIDTH * WIDTH] * len(tensors)
        assert handle._current().written == before


def test_a_write_that_the_schema_does_not_declare_survives_eviction():
    with memkit.budget(BUDGET):
        tensors = crowd()
        for tensor in tensors * 2:
            bump_unannounced(tensor)
        assert all((tensor == 3).all() for tensor in tensors)


@pytest.mark.parametrize("keep", [keep_array, register])
def test_an_address_that_an_operator_keeps_stays_good(keep):
    with memkit.budget(BUDGET):
        tensor = torch.zeros(WIDTH, WIDTH)
        keep(tensor)
        crowd(), tensor.add_(5), crowd()
        array = kept.pop()
        assert (array == 5).all()
        array += 1
        assert (tensor == 6).all()


def test_addresses_that_are_never_given_back_stay_good_within_the_budget():
    """As an extension that is called directly takes them. On the CPU they are pages of a file once room is short."""
    memkit.budget(BUDGET).remove()
    with memkit.track() as record, memkit.budget(BUDGET):
        tensors = crowd()
        arrays = list(map(by_address, tensors))
        for index, array in enumerate(arrays):
            array += index
        crowd()
        assert [tensor.mean().item() for tensor in tensors] == list(range(1, len(tensors) + 1))
    assert record.peak_bytes <= BUDGET


@pytest.mark.parametrize("tool", TOOLS)
def test_the_tensors_inside_a_subclass_move(tool):
    def layer():
        made = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
        made.weight = nn.Parameter(TwoTensor(made.weight.data.clone(), made.weight.data * 2), requires_grad=False)
        return made

    def program(hold):
        model = hold(network(layer))
        for weight in model.parameters():
            weight.mul_(1.5)
        return [model(torch.randn(8, WIDTH)) for _ in range(3)]

    check(tool, program, observe=lambda outputs: [digest([each.a, each.b]) for each in outputs])


def test_a_triton_launch_leases_its_tensors(tmp_path):
    pytest.importorskip("triton")
    (script := tmp_path / "program.py").write_text("""
import gc, torch, torch_memkit as memkit

memkit.budget("512KiB").remove()
with memkit.track() as record, memkit.budget("512KiB") as handle:
    import triton, triton.language as tl

    @triton.jit
    def add_into(source, target, COUNT: tl.constexpr):
        places = tl.arange(0, COUNT)
        tl.store(target + places, tl.load(target + places) + tl.load(source + places))

    tensors = [torch.full((1 << 14,), float(index)) for index in range(32)]
    for source, target in zip(tensors, tensors[1:]):
        add_into[(1,)](source, target=target, COUNT=1 << 14)
        gc.collect()  # The interpreter leaves aliases of the tensors in cycles.
    assert [tensor.mean().item() for tensor in tensors] == [index * (index + 1) / 2 for index in range(32)]
assert record.peak_bytes <= 512 << 10 and "Could not move" not in repr(handle), handle
""")
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": str(ROOT)}
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_library_that_is_not_as_expected_is_left_alone(monkeypatch):
    monkeypatch.setitem(integrations._PATCHES, "json", integrations.triton.PATCHES["triton.runtime.jit"])
    before = dict(vars(sys.modules["json"]))
    _ = integrations.Integrations()
    assert vars(sys.modules["json"]) == before


def test_libraries_are_patched_only_while_a_budget_lives():
    run_python("""
        import gc, sys

        wrapper = torch.nn.parallel.DistributedDataParallel
        before = wrapper._pre_forward
        with memkit.budget("1MiB"):
            assert wrapper._pre_forward is not before and "torch._inductor.output_code" not in sys.modules
        gc.collect()
        assert wrapper._pre_forward is before
    """)


@pytest.mark.real_memory
def test_reading_a_mapped_file_through_leaves_its_pages_out_and_its_changes_in(tmp_path):
    torch.save([torch.ones(MiB) for _ in range(16)], tmp_path / "file.pt")
    run_python(f"""
        from benchmarks.measure import resident_bytes

        with memkit.budget("8MiB"):
            tensors = torch.load({str(tmp_path / "file.pt")!r}, mmap=True)
            tensors[3][5000] = 2
            kept = [torch.ones(1 << 20).sum() * torch.ones(1 << 20) for _ in range(4)]
            before = resident_bytes("RssFile")
            for _ in range(2):
                assert sum(tensor.sum().item() for tensor in tensors) == (16 << 20) + 1
            assert resident_bytes("RssFile") - before < 16 << 20
    """)
