"""Datasets and collate functions that spawned workers can import."""

import os
import random
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

LARGE = 20_000  # Elements of a sample that is lent from the arena, and not copied out.


class Samples(Dataset):
    def __init__(self, make, count):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


class Stream(IterableDataset):
    """Each worker yields another number of samples."""

    def __iter__(self):
        worker = get_worker_info()
        return map(augmented, range(5 + (4 * worker.id if worker else 0)))


class SelfPinning:
    def __init__(self, samples):
        self.data, self.pinned_itself = torch.stack(samples), False

    def pin_memory(self):
        self.data, self.pinned_itself = self.data.pin_memory(), True
        return self


def numbered(index):
    return torch.full((LARGE,), float(index))


def augmented(index):
    noise = [random.random(), np.random.rand()]
    return {"image": torch.randn(LARGE) + index, "noise": noise, "name": f"sample {index}", "label": index}


def dies(index):
    os.kill(os.getpid(), 9)


def never_returns(index):
    time.sleep(1000)


def raises_at_one(index):
    return torch.tensor(1 // (index - 1))


def arena_bytes():
    """What this process has mapped of any loader's shared memory."""
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:torch-memkit" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in (line.split()[0].split("-") for line in lines))
