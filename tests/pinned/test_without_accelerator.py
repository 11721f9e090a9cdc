"""With no accelerator, the same script runs."""

import pytest
import torch
from torch.utils.data import default_collate

import torch_memkit as memkit
from tests.data.samples import BATCHES, assert_same_batch
from tests.pinned.layouts import LAYOUTS
from tests.support import assert_same, run_python

pytestmark = [
    pytest.mark.skipif(torch.accelerator.is_available(), reason="tests/cuda covers this machine"),
    pytest.mark.filterwarnings("ignore:torch-memkit found no accelerator"),
]


def test_every_call_works_and_there_is_one_warning():
    script = """
        import warnings

        warnings.simplefilter("always")
        tensor = memkit.unpin_(memkit.pin_(memkit.pin(memkit.empty(3, pin_memory=True))))
        with memkit.pinned_alloc() as first, memkit.stream_role("h2d") as second, memkit.stream_safe("1MiB"):
            memkit.record_stream(memkit.collate([torch.ones(3)]))
        assert first is second is memkit.allocation_stream(tensor) is None
        assert memkit.to_device(tensor, "cpu") is tensor and not tensor.is_pinned()
        pool = memkit.pinned
        pool.install(), pool.set_limit("1MiB"), pool.reserve("2MiB"), pool.empty_cache(), pool.uninstall()
        assert set(pool.stats().values()) == {0}
    """
    assert run_python(script, CUDA_VISIBLE_DEVICES="").stderr.count("no accelerator") == 1


@pytest.mark.parametrize(
    "line",
    [
        "memkit.pin(torch.ones(1))",
        "with memkit.pinned_alloc(): pass",
        "next(iter(torch.utils.data.DataLoader([1], collate_fn=memkit.collate)))",
    ],
)
def test_the_warning_points_at_the_users_line(line):
    assert "<string>:2: UserWarning: torch-memkit found no accelerator" in run_python(line).stderr


@pytest.mark.parametrize("name", LAYOUTS)
def test_pin_still_copies_and_keeps_strides(name):
    source = LAYOUTS[name]()
    copy = memkit.pin(source)
    assert_same(copy, source)
    assert copy.data_ptr() != source.data_ptr() or source.numel() == 0


def test_gradients_flow_through_pin_and_a_later_write():
    leaf = torch.ones(1).expand(3).requires_grad_()
    (memkit.pin(leaf).sum() + memkit.pin(leaf * 1).mul_(2).sum()).backward()
    assert leaf.grad.tolist() == [3, 3, 3]


@pytest.mark.parametrize("name", BATCHES)
def test_collate_equals_default_collate(name):
    batch = BATCHES[name]()
    assert_same_batch(memkit.collate(batch), default_collate(batch))


def test_bad_arguments_are_still_errors():
    with pytest.raises(ValueError, match="'compute', 'h2d', 'd2h', 'pinned', not 'upload'"):
        memkit.stream_role("upload").__enter__()
    with pytest.raises(ValueError, match="'lots'"):
        memkit.pinned.set_limit("lots")
    with pytest.raises(TypeError, match=r"torch\.Stream"):
        memkit.record_stream(torch.ones(1), "h2d")
    with pytest.raises(RuntimeError, match="cannot pin a tensor on meta"):
        memkit.pin(torch.ones(1, device="meta"))
