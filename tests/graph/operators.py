"""Custom operators with effects."""

import torch

LOG = []

library = torch.library.Library("memkit_graph_test", "DEF")
library.define("log(Tensor x, str label) -> ()")
library.impl("log", lambda x, label: LOG.append(label), "CompositeExplicitAutograd")
library.define("logged(Tensor x) -> Tensor")
library.impl("logged", lambda x: LOG.append("ran") or x.sum(), "CompositeImplicitAutograd")
library.define("noisy(Tensor x) -> Tensor")
library.impl("noisy", lambda x: x.sum() + torch.rand(()), "CPU")
library.impl("noisy", lambda x: x.new_empty(()), "Meta")
library.define("bump(Tensor(a!) x, Tensor by) -> ()")
ops = torch.ops.memkit_graph_test


@torch.library.impl(library, "bump", "CPU")
def bump(x, by):
    x.add_(by.sum())
