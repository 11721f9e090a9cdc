"""Training inside several of the contexts at once, on any device."""

import contextlib

import pytest
import torch
from torch import nn

import torch_memkit as memkit
from tests.checkpoint.support import batch, blocks
from tests.support import MiB, assert_same, assert_same_module


def names(order):
    return "-".join(context.__name__ for context in order)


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


def build_and_train(device, checkpointed):
    torch.manual_seed(0)
    model = blocks(count=4).to(device)
    plan = checkpointed and memkit.auto_checkpoint(model, "2.5MiB")
    optimizer = torch.optim.Adam(model.parameters())
    collate = memkit.collate if checkpointed else None
    for rows in torch.utils.data.DataLoader(batch(512), 256, shuffle=True, collate_fn=collate):
        optimizer.zero_grad()
        model(rows.to(device)).square().mean().backward()
        optimizer.step()
    assert not checkpointed or plan.extra_flops > 0
    return model, torch.rand(3)


def is_lazy():
    return memkit.is_lazy(torch.empty(MiB))


def is_tracked():
    return bool(torch.nn.modules.module._global_forward_hooks)


def check_nesting(order, signs, device):
    """`signs` has a function for each context, which tells whether that is in force."""
    expected, draws = build_and_train(device, checkpointed=False)
    before = thread_state()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), inside(order):
        model, after = build_and_train(device, checkpointed=True)
        in_force = [signs[context]() for context in order]
        model.append(nn.Linear(3, 3).to(device))(batch().to(device))
    afterwards = [signs[context]() for context in order]
    assert all(in_force) and not any(afterwards), (in_force, afterwards)
    assert thread_state() == before
    assert_same_module(model[:-1], expected)
    assert_same(after, draws)
