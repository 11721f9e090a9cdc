import collections
import os
import pty

import pytest
import torch
from torch import nn

import torch_memkit as memkit
from tests.support import assert_same, assert_same_module, both_ways, run_python


def network():
    return nn.Sequential(nn.Linear(20, 20), nn.BatchNorm1d(20))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_kept_variables_are_the_live_tensors(dtype):
    lazy, eager = both_ways(network)
    weight, mean = lazy[0].weight, lazy[1].running_mean
    assert memkit.materialize(lazy, dtype=dtype) is lazy
    assert weight is lazy[0].weight and mean is lazy[1].running_mean
    assert not memkit.is_lazy([lazy, weight, mean])
    assert_same_module(lazy, eager.to(dtype))


def test_real_and_lazy_parts_are_converted_alike():
    lazy, eager = both_ways(network)
    for model in (lazy, eager):
        model[0](torch.ones(20)).sum().backward()
    memkit.materialize(lazy, device="cpu", dtype=torch.float64)
    assert_same_module(lazy, eager.double())
    assert_same(lazy[0].weight.grad, eager[0].weight.grad)


def test_containers_and_plain_attributes_are_walked():
    with memkit.lazy_alloc():
        module = nn.Identity()
        module.table = torch.ones(3)
        nested = collections.UserDict(a=[torch.ones(3), ("text", torch.ones(3))], b=module)
    assert memkit.is_lazy(module) and memkit.is_lazy(nested)
    memkit.materialize(nested, dtype=torch.float16)
    assert not memkit.is_lazy(nested)
    assert (nested["a"][1][1].dtype, module.table.dtype) == (torch.float16, torch.float32)


def test_a_bad_dtype_or_device_changes_nothing():
    lazy, eager = both_ways(network)
    with pytest.raises(TypeError, match="floating or complex"):
        memkit.materialize(lazy, dtype=torch.int32)
    with pytest.raises(TypeError, match=r"must be a torch\.dtype"):
        memkit.materialize(lazy, dtype="half")
    with pytest.raises(RuntimeError, match="device"):
        memkit.materialize(lazy, device="gpu")
    with pytest.raises(ValueError, match="meta"):
        memkit.materialize(lazy, device="meta")
    assert all(map(memkit.is_lazy, lazy.parameters()))
    assert_same_module(lazy, eager)


def test_running_out_of_memory_leaves_the_rest_usable():
    with memkit.lazy_alloc():
        tensors = [torch.ones(3), torch.ones(2**42), torch.ones(3)]
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        memkit.materialize(tensors)
    assert list(map(memkit.is_lazy, tensors)) == [False, True, True]
    assert tensors[1][:5].sum() + tensors[2].sum() == 8


def test_a_progress_bar_appears_on_a_terminal_only():
    script = """
        import sys
        from torch_memkit.lazy import _progress

        _progress.QUIET_SECONDS = 0
        {}
        with memkit.lazy_alloc():
            model = torch.nn.Linear(9, 9)
        memkit.materialize(model)
    """
    assert "%" not in run_python(script.format("")).stderr
    reader, terminal = pty.openpty()
    try:
        import termios

        termios.tcsetwinsize(terminal, (24, 80))
        run_python(script.format(f"sys.stderr = open({os.ttyname(terminal)!r}, 'w')"))
        os.set_blocking(reader, False)
        assert "100%" in os.read(reader, 10_000).decode()
    finally:
        os.close(reader)
        os.close(terminal)


def test_from_pretrained_inside_the_block_gives_the_right_model(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    saved = GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=1, n_head=2))
    saved.save_pretrained(tmp_path)
    lazy, _ = both_ways(lambda: GPT2LMHeadModel.from_pretrained(tmp_path))
    assert_same_module(lazy, saved)
