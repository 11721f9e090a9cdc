"""Copy bandwidth, and overlap of copies with compute, on a real GPU: python -m benchmarks.transfer"""

from collections.abc import Callable

import torch

import torch_memkit as memkit
from benchmarks.measure import MiB, interleaved_medians, print_table
from tests.cuda_emulator import controls

Work = Callable[[], object]


def synchronized_medians(works: dict[str, Work], rounds: int) -> dict[str, float]:
    return interleaved_medians({n: lambda w=w: (w(), torch.cuda.synchronize()) for n, w in works.items()}, rounds)


def bandwidth(size: int, rounds: int) -> list[tuple[object, ...]]:
    device = torch.empty(size, dtype=torch.uint8, device="cuda")
    pageable = torch.ones(size, dtype=torch.uint8)
    hosts = {
        "pageable": pageable,
        "torch's pinned": pageable.pin_memory(),
        "memkit.pin": memkit.pin(pageable),
        "memkit.pin_": memkit.pin_(pageable.clone()),
    }
    up = synchronized_medians({n: lambda h=h: device.copy_(h, non_blocking=True) for n, h in hosts.items()}, rounds)
    down = synchronized_medians({n: lambda h=h: h.copy_(device, non_blocking=True) for n, h in hosts.items()}, rounds)
    return [(size // MiB, name, f"{size / up[name] / 1e9:.1f}", f"{size / down[name] / 1e9:.1f}") for name in hosts]


def overlap(size: int, width: int, rounds: int) -> list[tuple[object, ...]]:
    """Twenty steps, each of which uploads a pageable batch and then multiplies matrices."""
    batch, matrix = torch.ones(size // 4), torch.ones(width, width, device="cuda")
    resident = batch.cuda()

    def steps(upload: Callable[[], torch.Tensor]) -> Work:
        return lambda: [upload()[0] + (matrix @ matrix)[0, 0] for _ in range(20)]

    uploads: dict[str, Callable[[], torch.Tensor]] = {
        "no copy": lambda: resident,
        "Tensor.to": lambda: batch.to("cuda"),
        "pin_memory, then non-blocking to": lambda: batch.pin_memory().to("cuda", non_blocking=True),
        "memkit.to_device": lambda: memkit.to_device(batch, "cuda", non_blocking=True),
    }
    times = synchronized_medians({name: steps(upload) for name, upload in uploads.items()}, rounds)
    return [(name, f"{time / 20 * 1e3:.2f}", f"{time / times['no copy']:.2f}×") for name, time in times.items()]


def has_real_gpu() -> bool:
    real = torch.cuda.is_available() and not controls.ACTIVE
    if not real:
        print("No figures: this needs a real GPU, since the emulator's times would mean nothing.")
    return real


def main() -> None:
    if not has_real_gpu():
        return
    rows = [row for size in (1, 16, 256) for row in bandwidth(size * MiB, 21)]
    print_table("Copy bandwidth", ("MiB", "Host memory", "Upload GB/s", "Download GB/s"), rows)
    print_table("Overlap with compute", ("Upload", "Milliseconds a step", "Time"), overlap(64 * MiB, 6144, 7))


if __name__ == "__main__":
    main()
