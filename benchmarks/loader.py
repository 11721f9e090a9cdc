"""memkit.DataLoader beside torch's, both pinning: python -m tests.cuda_emulator -m benchmarks.loader

All of this is host work. On the emulator, locking memory is free, for both loaders.
"""

import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms

import torch_memkit as memkit
from benchmarks.measure import print_table

BATCH = 64
ROUNDS = 7


class Repeated(Dataset[Any]):
    """Samples that cost nothing to make, so that only the loader is measured."""

    def __init__(self, make: Callable[[int], Any], batches: int) -> None:
        self.samples, self.batches = [make(index) for index in range(BATCH)], batches

    def __len__(self) -> int:
        return self.batches * BATCH

    def __getitem__(self, index: int) -> Any:
        return self.samples[index % BATCH]


def record(index: int) -> dict[str, Any]:
    return {**{f"field {i}": torch.randn(16) for i in range(20)}, "label": index, "name": f"sample {index}"}


def jpeg_folder(root: Path) -> Dataset[Any]:
    """Copies of the photograph that matplotlib ships, with ImageNet's usual training transform."""
    import matplotlib.cbook

    photograph = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg")).resize((500, 375))
    (root / "class").mkdir()
    for index in range(8 * BATCH):
        photograph.rotate(index).save(root / "class" / f"{index}.jpg", quality=90)
    return datasets.ImageFolder(root, transforms.Compose([transforms.RandomResizedCrop(224), transforms.ToTensor()]))


def cpu_seconds() -> float:
    """Of this process and its workers, over all their threads, from the kernel's nanosecond clocks."""
    clocks = [~child.pid << 3 | 2 for child in psutil.Process().children()]
    return time.process_time() + sum(map(time.clock_gettime, clocks))


def epoch(loader: DataLoader[Any]) -> tuple[float, float]:
    cpu, wall = cpu_seconds(), time.perf_counter()
    for _ in loader:
        pass
    return (cpu_seconds() - cpu) / len(loader), (time.perf_counter() - wall) / len(loader)


def compare(name: str, dataset: Dataset[Any], workers: int) -> tuple[object, ...]:
    options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": True}
    loaders = [kind(dataset, BATCH, **options) for kind in (DataLoader, memkit.DataLoader)]
    rounds = [[epoch(loader) for loader in loaders] for _ in range(ROUNDS + 1)][1:]
    (their_cpu, their_wall), (our_cpu, our_wall) = (
        [statistics.median(sample[side][clock] for sample in rounds) for clock in (0, 1)] for side in (0, 1)
    )
    times = f"{their_cpu * 1e3:.3f}", f"{our_cpu * 1e3:.3f}", f"{their_cpu / our_cpu:.2f}×"
    return name, workers, *times, f"{1 / their_wall:.0f}", f"{1 / our_wall:.0f}"


def main() -> None:
    images, records = Repeated(lambda _: torch.randn(3, 224, 224), 30), Repeated(record, 200)
    # These first: torch's pin thread leaves the process with one thread.
    rows = [compare("3×224×224 images", images, 0), compare("Dicts of 20 small tensors", records, 0)]
    rows.append(compare("Tensors of 4 elements", Repeated(lambda _: torch.randn(4), 3000), 0))
    rows.append(compare("Integers", Repeated(int, 3000), 0))
    rows += [compare("3×224×224 images", images, 2), compare("Dicts of 20 small tensors", records, 2)]
    if importlib.util.find_spec("matplotlib"):  # `make gpu` does not ask for it.
        with tempfile.TemporaryDirectory() as folder:
            rows.append(compare("JPEG files", jpeg_folder(Path(folder)), 2))
    header = ("Samples", "Workers", "Torch CPU ms", "Memkit CPU ms", "Less CPU", "Torch batches/s", "Memkit batches/s")
    print_table("A pinned batch of 64", header, rows)


if __name__ == "__main__":
    main()
