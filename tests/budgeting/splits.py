"""For each split rule, seeded calls that are larger than the budget. Each yields all its results and gradients."""

import math
import random

import torch
import torch.nn.functional as F

import torch_memkit as memkit
from tests.pool.programs import digest, warm_up

BUDGET = 2 << 20
ELEMENTS = 3 << 18
RULES = {}


def rule(*operators):
    """Over a few seeds, each of the operators must run in tiles."""
    return lambda calls: RULES.setdefault(calls, {f"aten::{name}" for name in operators}) and calls


class Draw(random.Random):
    def __init__(self, seed, device):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.device = device
        self.dtype = [torch.float32, torch.bfloat16, torch.float64, torch.float32, torch.float16][seed % 5]
        self.is_regular = seed % 5 == 0

    def sizes(self, dims):
        """Half of them suit a vector loop."""
        inner = [self.choice([self.randint(3, 9), 8]) for _ in range(dims - 2)]
        inner.append(self.choice([256, 384, 512] if self.is_regular else [512, self.randint(300, 600)]))
        return [ELEMENTS // math.prod(inner) + self.randint(0, 9), *inner]

    def dense(self, *sizes):
        values = torch.randn(sizes) * torch.rand(sizes).mul(8).sub(6).exp2()
        return values.to(self.device, self.dtype)

    def strided(self, *sizes):
        way = "dense" if self.is_regular else self.choice(["dense", "permuted", "gaps", "offset"])
        if way == "permuted":
            order = self.sample(range(len(sizes)), len(sizes))
            return self.dense(*(sizes[dim] for dim in order)).permute([order.index(dim) for dim in range(len(sizes))])
        if way == "gaps":
            return self.dense(*sizes[:-1], sizes[-1] + 5)[..., 2:-3]
        return self.dense(math.prod(sizes) + 3)[3:].view(sizes) if way == "offset" else self.dense(*sizes)

    def picture(self, *sizes):
        is_last = not self.is_regular and self.random() < 0.4
        return self.dense(*sizes).to(memory_format=torch.channels_last if is_last else torch.contiguous_format)

    def indices(self, bound, *sizes):
        return torch.randint(bound, sizes).to(self.device)

    def with_gradients(self, function, *inputs):
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        result = function(*inputs)
        return result, *torch.autograd.grad(result, inputs, self.dense(*result.shape))


@rule("mul", "sigmoid", "gelu", "gelu_backward", "_to_copy", "where", "add_", "copy_", "clone", "atan2")
def pointwise(draw):
    sizes = draw.sizes(draw.randint(2, 4))
    a, b = draw.strided(*sizes), draw.strided(*sizes)
    row = draw.dense(*(draw.choice([1, size]) for size in sizes[1:]))
    yield from (a * b, a * row, a.sigmoid(), a.atan2(b), a.to(torch.float16), a.double(), torch.where(a > 0, a, row))
    yield from (a.transpose(0, 1).contiguous(), a / a.flatten()[5], a * draw.indices(9, sizes[-1]), a.pow(3))
    yield from draw.with_gradients(F.gelu, a)
    yield from (a.add_(b, alpha=0.3), a.mul_(a), b.copy_(row), a.masked_fill_(row > 0, -0.0))


@rule("mul", "tanh", "sub", "relu_")
def chains(draw):
    sizes = draw.sizes(2)
    a, b = draw.strided(*sizes), draw.strided(*sizes)
    for _ in range(3):
        before = a * 1.5
        a.add_(b.tanh(), alpha=0.7)
        yield from (((before - a).relu_() * b).sigmoid(), before, a)
    yield draw.dense(sizes[0], 1) - draw.dense(sizes[1])


@rule("cat", "constant_pad_nd", "slice_backward", "select_backward", "gather")
def moving_elements(draw):
    sizes = draw.sizes(3)
    a, dim = draw.strided(*sizes), draw.randrange(3)
    b = draw.strided(*(draw.randint(1, 9) if each == dim else size for each, size in enumerate(sizes)))
    yield from (torch.cat([b, a, a.new_empty(0), b], dim), F.pad(a, (draw.randint(0, 3), 2), value=1.5))
    yield from draw.with_gradients(lambda x: x[:, 1:], a)
    yield from draw.with_gradients(lambda x: x[:, 1], a)
    yield from draw.with_gradients(lambda x: x[7:-2], a)
    yield a.gather(2, draw.indices(sizes[2], *sizes[:2], 3))


@rule("embedding", "embedding_dense_backward")
def embeddings(draw):
    rows, width = draw.sizes(2)
    ids, padding = draw.indices(rows, draw.randint(1, 3), draw.randint(30, 90)), draw.choice([None, 3])
    yield from draw.with_gradients(lambda table: F.embedding(ids, table, padding), draw.strided(rows, width))
    yield F.embedding(draw.indices(50, 2, rows), draw.strided(50, width))


@rule("_softmax", "_softmax_backward_data", "_log_softmax", "nll_loss_backward")
def softmax_and_loss(draw):
    sizes = draw.sizes(3)
    a, dim = draw.strided(*sizes), -1 if draw.is_regular else draw.choice([-1, 1])
    yield from draw.with_gradients(lambda x: x.softmax(dim), a)
    labels, reduction = draw.indices(sizes[2], sizes[0] * sizes[1]), draw.choice(["mean", "none", "sum"])
    yield from draw.with_gradients(lambda x: F.cross_entropy(x.flatten(0, 1), labels, reduction=reduction), a)


@rule("sum", "mean", "amax", "max", "cumsum")
def reductions(draw):
    a, dim, keeps = draw.strided(*draw.sizes(3)), draw.randint(1, 2), draw.random() < 0.5
    yield from (a.sum(dim, keeps), a.sum(0), a.mean((1, 2), keeps), a.amax(dim), *a.max(dim, keeps), a.cumsum(dim))
    yield from (a.argmin(dim), a.logsumexp(dim), a.var(dim), a.norm(dim=dim))


@rule("native_layer_norm", "native_layer_norm_backward", "native_group_norm", "native_batch_norm")
def norms(draw):
    sizes = draw.choice([2, 3]), draw.randint(30, 50), draw.choice([8192, 8200])
    weights = draw.dense(sizes[2]), draw.dense(sizes[2])
    yield from draw.with_gradients(lambda x, w, b: F.layer_norm(x, w.shape, w, b), draw.strided(*sizes), *weights)
    picture, weights = draw.picture(2, 96, draw.randint(60, 70), 64), (draw.dense(96), draw.dense(96))
    yield from draw.with_gradients(lambda x, w, b: F.group_norm(x, 32, w, b), picture, *weights)
    mean, variance = draw.dense(96), draw.dense(96).abs()
    for trains in (True, False):
        yield from draw.with_gradients(
            lambda x, w, b, trains=trains: F.batch_norm(x, mean, variance, w, b, trains), picture, *weights
        )
    yield from (mean, variance)


@rule("mm", "addmm", "addmm_", "bmm")
def products(draw):
    (rows, columns), depth = draw.sizes(2), draw.choice([64, draw.randint(40, 90)])
    inputs = draw.strided(rows, depth), draw.strided(columns, depth), draw.dense(columns)
    yield from draw.with_gradients(F.linear, *inputs)
    yield draw.strided(rows, columns).addmm_(inputs[0], inputs[1].t(), beta=0.5)
    yield from draw.with_gradients(torch.bmm, draw.strided(24, 128, depth), draw.strided(24, depth, 256))


@rule("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward")
def attention(draw):
    length, groups, way = draw.choice([128, 150]), draw.choice([4, 8]), draw.choice(["causal", "masked", "full"])
    query, key, value = (draw.dense(6, length, heads, 32).transpose(1, 2) for heads in (8, groups, groups))
    mask = draw.dense(6, 1, length, length) if way == "masked" else None

    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, mask, is_causal=way == "causal", enable_gqa=True)

    yield from draw.with_gradients(attend, query, key, value)


@rule("convolution", "convolution_backward")
def convolutions(draw):
    size, stride, dilation = (
        (3, 1, 1) if draw.is_regular else (draw.randint(1, 4), draw.randint(1, 2), draw.randint(1, 2))
    )
    picture, padding = draw.picture(2, 64, draw.randint(60, 70), 48), draw.randrange(size)
    weights = draw.dense(64, 64, size, size), draw.dense(64)
    yield from draw.with_gradients(lambda *inputs: F.conv2d(*inputs, stride, padding, dilation), picture, *weights)
    yield from draw.with_gradients(lambda *inputs: F.conv_transpose2d(*inputs, stride, padding), picture, *weights)


@rule("max_pool2d_with_indices", "max_pool2d_with_indices_backward", "avg_pool2d", "upsample_nearest2d")
def planes(draw):
    picture = draw.picture(3, 64, draw.randint(60, 70), 64)
    yield from draw.with_gradients(lambda x: F.max_pool2d(x, 3, 2, 1), picture)
    yield from draw.with_gradients(lambda x: F.avg_pool2d(x, 2), picture)
    yield from draw.with_gradients(lambda x: F.interpolate(x, scale_factor=1.5), picture)
    yield from (F.interpolate(picture, scale_factor=1.5, mode="bilinear"), F.pad(picture, (1, 2, 2, 1), "reflect"))


def tiled_operators(calls, seed, device="cpu"):
    """Those that have run in tiles. All results must have plain torch's bits and strides."""

    def seen():
        return [(tensor.dtype, tensor.stride(), digest(tensor)) for tensor in calls(Draw(seed, device))]

    warm_up(device)
    expected = seen()
    with memkit.budget(BUDGET, device=device) as handle:
        actual = seen()
    assert actual == expected, f"with seed {seed}"
    assert handle.peak_bytes <= BUDGET
    return set(handle._current().tiled)
