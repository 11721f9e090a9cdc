"""Programs that no call of `fit` covers. Each takes a device, needs several budgets, and yields tensors."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from tests.pool.support import WEIGHT, WIDTH, network, rows

BUDGET = 12 * WEIGHT


def steps(model, optimizer, device, loss=lambda output: output.square().mean(), count=3):
    for _ in range(count):
        loss(model(rows().to(device))).backward()
        optimizer.step(), optimizer.zero_grad()


def tensors_of_no_module(device):
    makers = torch.randn, torch.ones, lambda *size, **options: torch.arange(WIDTH**2.0, **options).view(size)
    made = [make(WIDTH, WIDTH, device=device) for _ in range(12) for make in makers]
    yield from (a @ b for a, b in zip(made, reversed(made), strict=True))


def tensors_from_lists(device):
    yield from [torch.tensor([float(index)] * WIDTH**2, device=device) for index in range(40)]


def results_of_arrays(device):
    array = torch.ones(WIDTH, WIDTH).numpy().copy()
    yield from [torch.from_numpy(array).to(device) * index for index in range(40)]


def threads(device):
    with ThreadPoolExecutor(2) as pool:
        yield from list(pool.map(lambda index: torch.full((WIDTH, WIDTH), index / 7, device=device).sin(), range(40)))


def training(device):
    model = network(32).to(device)
    steps(model, torch.optim.AdamW(model.parameters()), device)
    yield from model.parameters()


def a_teacher_and_an_average(device):
    student, teacher = network().to(device), network(24).to(device).requires_grad_(False)
    average, optimizer = copy.deepcopy(student), torch.optim.Adam(student.parameters())
    for _ in range(2):
        steps(student, optimizer, device, lambda output: (output - teacher(rows().to(device))).square().sum(), 1)
        for mean, weight in zip(average.parameters(), student.parameters(), strict=True):
            mean.data.lerp_(weight.data, 0.1)
    yield from average.parameters()


def a_gradient_penalty(device):
    model, x = network(24).to(device), rows().to(device).requires_grad_()
    for _ in range(2):
        (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        gradient.square().sum().backward()
    yield from (weight.grad for weight in model.parameters())


def the_best_state_so_far(device):
    model = network(24).to(device)
    best = copy.deepcopy(model.state_dict())
    steps(model, torch.optim.SGD(model.parameters(), 0.1), device, count=1)
    yield model[0][0].weight
    model.load_state_dict(best)
    yield from model.parameters()


def saving_and_resuming(device):
    model, file = network(24).to(device), io.BytesIO()
    steps(model, optimizer := torch.optim.Adam(model.parameters()), device, count=1)
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    model, (weights, state) = network(24).to(device), torch.load(io.BytesIO(file.getvalue()))
    model.load_state_dict(weights)
    (optimizer := torch.optim.Adam(model.parameters())).load_state_dict(state)
    steps(model, optimizer, device, count=1)
    yield from model.parameters()


def a_trained_image(device):
    image = rows(WIDTH).to(device).requires_grad_()
    optimizer = torch.optim.LBFGS([image], max_iter=12, tolerance_grad=0, tolerance_change=0)

    def closure():
        optimizer.zero_grad()
        (loss := (image.sin() * image.t()).square().sum()).backward()
        return loss

    optimizer.step(closure)
    yield image


def transforms(device):
    model = network(24).to(device)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    x = rows(4).to(device)
    yield torch.func.vmap(torch.func.grad(lambda row: torch.func.functional_call(model, weights, row).sum()))(x)


def dropout_and_batch_norm(device):
    layers = (nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.2), nn.ReLU(inplace=True))
    model = nn.Sequential(*(copy.deepcopy(layer) for _ in range(20) for layer in layers)).to(device)
    steps(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), device)
    yield from model.state_dict().values()


def pickling_and_printing(device):
    made = [torch.randn(WIDTH, WIDTH, device=device) for _ in range(30)]
    yield torch.tensor(list("".join(map(str, made)).encode()), dtype=torch.uint8)
    yield pickle.loads(pickle.dumps(made[0]))


PROGRAMS = [
    tensors_of_no_module,
    tensors_from_lists,
    results_of_arrays,
    threads,
    training,
    a_teacher_and_an_average,
    a_gradient_penalty,
    the_best_state_so_far,
    saving_and_resuming,
    a_trained_image,
    transforms,
    dropout_and_batch_norm,
    pickling_and_printing,
]


# Each of these has a tensor that is larger than the budget by itself.
SIDE = 4 * WIDTH


def large(device, side=SIDE):
    return torch.randn(side, side, device=device)


def products_and_reductions(device):
    a, b = large(device), large(device)
    yield from (a @ b.t(), a.sum(0), (a * b).softmax(-1), torch.cat([a, b[:7]]), a.sort(0).values, a.half())


def writes_and_aliases(device):
    a = large(device)
    row, kept = a[3], a.clone()
    a.mul_(3).add_(kept.t())
    row.zero_()
    torch.sin(kept, out=kept)
    torch.add(a, kept, out=(resized := torch.empty(0, device=device)))
    yield from (a, row, kept, resized.mul_(2))


def a_convolutional_step(device):
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU(), nn.Upsample(scale_factor=2)
    model = nn.Sequential(*layers, nn.Dropout(), nn.Conv2d(16, 3, 3)).to(device)
    for _ in range(2):
        model(torch.randn(2, 3, 64, 64).to(device)).square().mean().backward()
    yield from (weight.grad for weight in model.parameters())


def a_large_weight(device):
    model = nn.Sequential(nn.Linear(SIDE, SIDE), nn.Tanh()).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model(model(torch.randn(8, SIDE).to(device))).sum().backward()
        optimizer.step(), optimizer.zero_grad()
    yield from (*model.parameters(), *copy.deepcopy(model).parameters())


def saving_and_loading_it(device):
    torch.save([a := large(device), a[1], large(device)], file := io.BytesIO())
    whole, row, other = torch.load(io.BytesIO(file.getvalue()))
    whole += other
    yield from (a, whole, row)


OVERSIZED = [products_and_reductions, writes_and_aliases, a_convolutional_step, a_large_weight, saving_and_loading_it]
