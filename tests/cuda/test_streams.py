import contextlib

import pytest
import torch
from torch import nn

import torch_memkit as memkit
from tests.cuda.support import delay, holds, on_device, racing, stalled
from tests.pinned.layouts import LAYOUTS
from tests.support import MiB, assert_same, assert_same_module
from torch_memkit.streams import _transfer


def stream_for(role):
    with memkit.stream_role(role) as stream:
        return stream


def test_roles_pick_streams_nest_and_own_what_they_allocate():
    streams = {role: stream_for(role) for role in ("compute", "h2d", "d2h")}
    assert len(set(streams.values())) == 3 and streams["compute"] == torch.cuda.default_stream()
    for role, stream in streams.items():
        with pytest.raises(KeyError), memkit.stream_role("d2h"), memkit.stream_role(role, "cuda:0"):
            assert torch.cuda.current_stream() == stream == stream_for("pinned")
            tensor = torch.empty(100, device="cuda")
            raise KeyError
        assert torch.cuda.current_stream() == streams["compute"]
        assert memkit.allocation_stream(tensor[5:]) == stream
    assert memkit.allocation_stream(torch.ones(1)) is None


def test_allocation_stream_follows_an_address_to_its_next_owner():
    for stream in [torch.cuda.Stream() for _ in range(3)]:
        with torch.cuda.stream(stream):
            tensor = torch.empty(4 * MiB, device="cuda")
        assert memkit.allocation_stream(tensor) == stream
        del tensor
        torch.cuda.empty_cache()


def survives_being_dropped(use, context=contextlib.nullcontext):
    """Whether a stalled stream still reads the old values of a tensor that was dropped and whose place was taken."""
    source, target, twos = [on_device(1)], on_device(0, 1000), memkit.pin(torch.full((1024,), 2.0))
    with context(), stalled(torch.cuda.Stream()) as side:
        with torch.cuda.stream(side):
            target.copy_(source[0][24:], non_blocking=True)
            use(source[0], side)
        source.clear()
        overwriting = twos.to("cuda", non_blocking=True)
        # Long enough for the write to land, unless the default stream has been made to wait.
        delay(torch.cuda.Stream()).synchronize()
    return holds(target, 1) and holds(overwriting, 2)


def no_use(tensor, stream):
    pass


def test_without_protection_a_dropped_tensor_is_overwritten():
    with racing():
        assert not survives_being_dropped(no_use)


USES = {
    "record_view": lambda tensor, stream: memkit.record_stream(tensor[500:], stream),
    "record_container": lambda tensor, stream: memkit.record_stream({"a": [tensor, torch.ones(1), "text"]}),
    "free": lambda tensor, stream: memkit.free(tensor),
}


@pytest.mark.parametrize("name", USES)
def test_a_recorded_use_protects_the_whole_block(name):
    assert survives_being_dropped(USES[name])


@pytest.mark.parametrize("max_pending", [None, 0, "1GiB"])
@pytest.mark.parametrize("use", [no_use, USES["free"], lambda t, s: t.untyped_storage().resize_(0)], ids=list("dfr"))
def test_stream_safe_protects_every_input(use, max_pending):
    assert survives_being_dropped(use, lambda: memkit.stream_safe(max_pending))


def test_a_tensor_dropped_after_a_bounded_block_is_still_protected():
    def use_inside_block(tensor, stream):
        with memkit.stream_safe(0):
            torch.empty_like(tensor).copy_(tensor)

    assert survives_being_dropped(use_inside_block)


def test_stream_safe_ends_with_its_block():
    with pytest.raises(KeyError), memkit.stream_safe(), memkit.stream_safe(0):
        raise KeyError
    with racing():
        assert not survives_being_dropped(no_use)


@pytest.mark.parametrize("context", [contextlib.nullcontext, memkit.stream_safe, lambda: memkit.stream_safe(0)])
def test_stream_safe_covers_the_backward_pass(context):
    results = []

    class RacesInBackward(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, gradient):
            results.append(survives_being_dropped(no_use))
            return gradient

    loss = RacesInBackward.apply(on_device(1).requires_grad_()).sum()
    with racing(context is contextlib.nullcontext), context():
        loss.backward()
    assert results == [context is not contextlib.nullcontext]


@pytest.mark.parametrize("allocate", [memkit.pin, torch.Tensor.pin_memory])
def test_record_stream_holds_a_pinned_block(allocate):
    tensor = allocate(torch.ones(1024))
    address = tensor.data_ptr()
    with stalled(torch.cuda.Stream()) as stream:
        memkit.record_stream(tensor[5:], stream)
        del tensor
        assert address not in [tensor.data_ptr() for tensor in [allocate(torch.ones(1024)) for _ in range(8)]]


@pytest.mark.parametrize(("max_pending", "reserved"), [(None, 512), ("64MiB", 96), (0, 32)])
def test_max_pending_bounds_the_memory_behind_a_stalled_stream(max_pending, reserved):
    sources = [memkit.empty(4 * MiB, pin_memory=True) for _ in range(32)]
    for value, source in enumerate(sources):
        source[:1024] = value
    targets = [on_device(-1) for _ in sources]
    before = torch.cuda.memory_reserved()
    with stalled(torch.cuda.Stream()) as side, memkit.stream_safe(max_pending):
        for source, target in zip(sources, targets, strict=True):
            tensor = source.to("cuda", non_blocking=True)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                target.copy_(tensor[:1024], non_blocking=True)
        assert torch.cuda.memory_reserved() - before <= reserved * MiB
    assert all(holds(target, value) for value, target in enumerate(targets))


@pytest.mark.parametrize("max_pending", [None, 0])
def test_stream_safe_changes_no_bit(max_pending):
    def train(context):
        torch.manual_seed(0)
        model, inputs = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8)).cuda(), torch.randn(8, 8).cuda()
        torch.cuda.synchronize()
        with context, torch.cuda.stream(torch.cuda.Stream()):
            outputs = model(inputs)
            (outputs.prod() + torch.linalg.svdvals(outputs).sum()).backward()
            torch.optim.Adam(model.parameters()).step()
        torch.cuda.synchronize()
        return model

    assert_same_module(train(memkit.stream_safe(max_pending)), train(contextlib.nullcontext()))


def test_free_gives_device_memory_back_with_no_host_sync():
    tensor = on_device(1, MiB)
    view, before = tensor[5:], torch.cuda.memory_allocated()
    with stalled(torch.cuda.current_stream()):
        memkit.free(tensor)
        assert torch.cuda.memory_allocated() == before - 4 * MiB
    with pytest.raises(RuntimeError, match=r"memkit\.free"):
        view.cpu()


@pytest.mark.parametrize("name", LAYOUTS)
def test_to_device_equals_to(name):
    source = LAYOUTS[name]()
    moved = memkit.to_device({"a": (source, "text")}, "cuda")["a"][0]
    assert_same(moved, source.cuda())
    assert_same(memkit.to_device(moved, "cpu"), source.cuda().cpu())
    assert memkit.to_device(moved, "cuda") is moved
    assert memkit.allocation_stream(moved) == (stream_for("h2d") if source.numel() else None)


def test_gradients_flow_through_to_device():
    leaf = torch.ones(4, requires_grad=True)
    memkit.to_device(memkit.to_device(leaf, "cuda") * 3, "cpu").sum().backward()
    assert holds(leaf.grad, 3)


def test_a_blocking_transfer_is_done_with_its_host_memory_on_return():
    tensor, source = on_device(5), memkit.pin(torch.ones(1024))
    delay(stream_for("d2h"))
    assert (memkit.to_device(tensor, "cpu") == 5).all()
    delay(stream_for("h2d"))
    moved = memkit.to_device(source, "cuda")
    source.zero_()
    assert holds(moved, 1)


@pytest.fixture(params=[True, False], ids=["protected", "unprotected"])
def protected(request, monkeypatch):
    """Runs a race twice. With the waits and records taken out of to_device, it must be lost."""
    if not request.param:
        monkeypatch.setattr(_transfer, "record_stream", no_use)
        monkeypatch.setattr(torch.cuda.Stream, "wait_stream", no_use)
    with racing(not request.param):
        yield request.param


def test_the_current_stream_waits_for_an_upload(protected):
    target = on_device(0)
    delay(stream_for("h2d"))
    moved = memkit.to_device(torch.full((1024,), 41.0 + protected), "cuda", non_blocking=True)
    assert holds(target.copy_(moved), 41 + protected) == protected


def test_an_upload_is_not_reused_while_the_current_stream_reads_it(protected):
    target, moved = on_device(0), memkit.to_device(torch.ones(1024), "cuda")
    torch.cuda.synchronize()
    delay(torch.cuda.current_stream())
    target.copy_(moved)
    del moved
    memkit.to_device(torch.zeros(1024), "cuda")
    assert holds(target, 1) == protected


def test_a_download_waits_for_the_current_stream(protected):
    tensor, ones = on_device(0), on_device(1)
    delay(torch.cuda.current_stream())
    assert holds(memkit.to_device(tensor.copy_(ones), "cpu"), 1) == protected


def test_a_write_after_a_download_waits_for_it(protected):
    tensor, zeros = on_device(1), on_device(0)
    delay(stream_for("d2h"))
    host = memkit.to_device(tensor, "cpu", non_blocking=True)
    tensor.copy_(zeros)
    assert holds(host, 1) == protected


def test_an_upload_waits_for_the_download_of_the_same_tensor(protected):
    tensor = on_device(51 + protected)
    delay(stream_for("d2h"))
    host = memkit.to_device(tensor, "cpu", non_blocking=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        back = memkit.to_device(host, "cuda", non_blocking=True)
    assert holds(back, 51 + protected) == protected


def test_a_pinned_source_with_gaps_is_gathered_only_after_its_download():
    tensor = on_device(61)
    delay(stream_for("d2h"))
    host = memkit.to_device(tensor, "cpu", non_blocking=True)
    assert holds(memkit.to_device(host[::2], "cuda", non_blocking=True), 61)


@pytest.mark.parametrize(
    "move",
    [memkit.to_device, lambda boxes, device: next(iter(memkit.prefetch([boxes], device)))],
    ids=["to", "prefetch"],
)
def test_a_subclass_keeps_its_attributes(move):
    from torchvision.tv_tensors import BoundingBoxes

    boxes = BoundingBoxes(torch.rand(3, 4), format="XYWH", canvas_size=(5, 7))
    for device in ("cuda", "cpu"):
        expected, boxes = boxes.to(device), move(boxes, device)
        assert (type(boxes), boxes.canvas_size) == (BoundingBoxes, (5, 7))
        assert_same(boxes.data, expected.data)
