"""Seeded random programs under `fit`, with tight budgets. Plain torch is the oracle, and the allocator the judge."""

import concurrent.futures
import contextlib
import functools
import hashlib
import random
import threading
import warnings

import torch

import torch_memkit as memkit
from tests.pool.actions import ACTIONS, WIDTH, Job, Network

WEIGHT = 4 * WIDTH * WIDTH
# A model's state takes up to 24 weights. One operator in each of two threads and a kept array take 7.
BUDGETS = range(8 * WEIGHT, 16 * WEIGHT)
# What the programs make outside any budget: inputs, one copied tensor, and the copy from which a digest is taken.
OUTSIDE = 3 * WEIGHT


def digest(seen):
    if isinstance(seen, list | tuple):
        return [digest(each) for each in seen]
    if not isinstance(seen, torch.Tensor):
        return seen
    values = seen.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return seen.shape, seen.dtype, hashlib.sha1(values).hexdigest()


def run(seed, device, with_fit):
    """Returns all that the program has seen, and the sum of its budgets."""
    choices, jobs, budgets, seen = random.Random(seed), [], {}, []

    def fit(job):
        budget = choices.choice(BUDGETS)
        budgets[job] = max(budget, budgets.get(job, 0))
        if with_fit:
            memkit.fit(job, budget, device=device)
        else:
            job.to(device)

    torch.manual_seed(seed)
    for _ in range(choices.choice([1, 1, 2])):
        with memkit.lazy_alloc() if with_fit else contextlib.nullcontext():
            model = Network(choices)
        fit(model)
        jobs.append(Job(model, choices, device))
    jobs[0].other, jobs[-1].other = jobs[-1], jobs[0]
    for _ in range(choices.randint(4, 9)):
        job, action = choices.choice(jobs), choices.choice(ACTIONS)
        if choices.random() < 0.08:
            fit(job.model)
        seen.append((action.__name__, digest(action(job))))
    for job in jobs:
        weights = list(job.model.parameters())
        state = [tensor for each in job.optimizer.state.values() for tensor in each.values()]
        array = None if job.array is None else torch.as_tensor(job.array)
        seen.append(("the end", digest([weights, [weight.grad for weight in weights], state, job.kept, array])))
        job.other = None
    return seen, sum(budgets.values())


@functools.cache
def warm_up(device):
    """The first use of each tool checks its assumptions about torch, with memory of its own."""
    memkit.fit(memkit.lazy_alloc()(torch.nn.Linear)(WIDTH, WIDTH), device=device).remove()
    layer, both_have_multiplied = torch.nn.Linear(WIDTH, WIDTH, device=device), threading.Barrier(2)

    def multiply(_):
        layer(torch.ones(2, WIDTH, device=device))
        both_have_multiplied.wait(60)

    # Before 2.16, torch keeps a workspace of cuBLAS for good for each thread that has multiplied beside another.
    layer(torch.ones(2, WIDTH, device=device)).sum().backward()
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        list(threads.map(multiply, range(2)))


def check(seed, device="cpu", workspace=0):
    warm_up(device)
    expected, _ = run(seed, device, with_fit=False)
    with warnings.catch_warnings(), memkit.track() as record:
        warnings.filterwarnings("ignore", "fit cannot move")  # The arrays.
        warnings.filterwarnings("error", "fit goes over")
        actual, budget = run(seed, device, with_fit=True)
    for (name, ours), (_, theirs) in zip(actual, expected, strict=True):
        assert ours == theirs, f"other bits at {name}, in {[name for name, _ in expected]}"
    # These budgets have no room for cuBLAS's workspace, and each thread that is multiplying has its own.
    allowed = budget + OUTSIDE + workspace * (2 if "in_two_threads" in dict(expected) else 1)
    assert record.peak_bytes <= allowed, f"{record.peak_bytes} bytes of {allowed}, in {[name for name, _ in expected]}"
