"""All the tools at once."""

import contextlib
import gc
import itertools
import tracemalloc

import psutil
import pytest
import torch
from torch import nn

import torch_memkit as memkit
from tests.checkpoint.support import batch, blocks
from tests.support import MiB, assert_same, assert_same_module

pytestmark = pytest.mark.filterwarnings("ignore:.*no accelerator")

CONTEXTS = [memkit.lazy_alloc, memkit.pinned_alloc, memkit.stream_safe, memkit.track]
ORDERS = list(itertools.permutations(CONTEXTS))


@contextlib.contextmanager
def inside(contexts):
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        yield


def thread_state():
    """What a context could leave behind."""
    hooks = torch.nn.modules.module
    return (
        repr(torch._C._dispatch_tls_local_include_set()),
        repr(torch._C._dispatch_tls_local_exclude_set()),
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        [len(table) for name, table in vars(hooks).items() if name.startswith("_global_") and isinstance(table, dict)],
        memkit.is_lazy(torch.empty(MiB)),
    )


def build_and_train(checkpointed):
    torch.manual_seed(0)
    model = blocks(count=4)
    plan = checkpointed and memkit.auto_checkpoint(model, "2.5MiB")
    optimizer = torch.optim.Adam(model.parameters())
    collate = memkit.collate if checkpointed else None
    for rows in torch.utils.data.DataLoader(batch(512), 256, shuffle=True, collate_fn=collate):
        optimizer.zero_grad()
        model(rows).square().mean().backward()
        optimizer.step()
    assert not checkpointed or plan.extra_flops > 0
    return model, torch.rand(3)


@pytest.mark.parametrize("order", ORDERS, ids=lambda order: "-".join(context.__name__ for context in order))
def test_the_contexts_nest_in_any_order_and_clean_up_after_an_exception(order):
    expected, draws = build_and_train(checkpointed=False)
    before = thread_state()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), inside(order):
        model, after = build_and_train(checkpointed=True)
        model.append(nn.Linear(3, 3))(batch())
    assert thread_state() == before
    assert_same_module(model[:-1], expected)
    assert_same(after, draws)


@pytest.mark.slow
def test_five_hundred_steps_leak_nothing():
    with memkit.lazy_alloc():
        model = blocks(count=3)
    plan, optimizer = memkit.auto_checkpoint(model, "1.5MiB"), torch.optim.Adam(model.parameters())
    batches = [list(batch(rows)) for rows in (256, 192, 128)]

    def run(steps):
        for step in range(steps):
            with inside(ORDERS[step % len(ORDERS)]):
                optimizer.zero_grad(set_to_none=False)
                model(memkit.collate(batches[step % 3])).square().mean().backward()
                optimizer.step()

    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0], psutil.Process().memory_info().rss

    run(48)
    tracemalloc.start()
    try:
        run(24)
        python, resident = held()
        with memkit.track() as short:
            run(3)
        with memkit.track() as long:
            run(501)
        assert long.peak_bytes == short.peak_bytes and plan.predicted_peak <= 1.5 * MiB
        del short, long
        python_after, resident_after = held()
    finally:
        tracemalloc.stop()
    assert python_after - python < 50_000 and resident_after - resident < 8 * MiB
