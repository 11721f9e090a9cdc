"""The cards that a dry run can model, and the rates at which plans are priced."""

import contextlib
import re
from typing import NamedTuple

import torch

from torch_memkit._sizes import parse_size

# CUDA's context and the kernels that libraries load. An allowance: it differs from driver to driver.
CONTEXT_BYTES = 512 << 20
_GiB = 1 << 30


class Rates(NamedTuple):
    """For one second. The FLOPs are those of dense products in half precision, and the link is PCIe, one way."""

    source: str
    flops: float
    memory: float
    link: float
    disk: float = 5e9  # An NVMe drive.
    launches: float = 2e5


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    total: int  # As CUDA reports it.
    is_limited: bool = True


# The name, the compute capability, and the GiB that CUDA reports, which is less than what is on the box. Then, from the
# makers' data sheets, TFLOPS and the GB/s of its memory, and the GB/s that its PCIe link carries in practice. The first
# of a name is what the bare name means.
_TABLE = (
    ("V100 32GB", 7, 0, 31.7, 125, 900, 12),
    ("V100 16GB", 7, 0, 15.7, 125, 900, 12),
    ("T4 16GB", 7, 5, 14.6, 65, 320, 12),
    ("RTX 2080 Ti 11GB", 7, 5, 10.6, 54, 616, 12),
    ("A100 80GB", 8, 0, 79.2, 312, 2039, 25),
    ("A100 40GB", 8, 0, 39.4, 312, 1555, 25),
    ("A30 24GB", 8, 0, 23.5, 165, 933, 25),
    ("A10 24GB", 8, 6, 22.0, 125, 600, 25),
    ("A10G 24GB", 8, 6, 22.0, 70, 600, 25),
    ("A40 48GB", 8, 6, 44.3, 150, 696, 25),
    ("RTX A4000 16GB", 8, 6, 15.6, 77, 448, 25),
    ("RTX A5000 24GB", 8, 6, 23.6, 111, 768, 25),
    ("RTX A6000 48GB", 8, 6, 47.4, 155, 768, 25),
    ("RTX 3060 12GB", 8, 6, 11.75, 25, 360, 25),
    ("RTX 3060 Ti 8GB", 8, 6, 7.7, 32, 448, 25),
    ("RTX 3070 8GB", 8, 6, 7.7, 41, 448, 25),
    ("RTX 3080 10GB", 8, 6, 9.7, 60, 760, 25),
    ("RTX 3080 Ti 12GB", 8, 6, 11.7, 68, 912, 25),
    ("RTX 3090 24GB", 8, 6, 23.6, 71, 936, 25),
    ("L4 24GB", 8, 9, 22.0, 121, 300, 25),
    ("L40 48GB", 8, 9, 44.3, 181, 864, 25),
    ("L40S 48GB", 8, 9, 44.3, 362, 864, 25),
    ("RTX 6000 Ada 48GB", 8, 9, 47.4, 364, 960, 25),
    ("RTX 4060 8GB", 8, 9, 7.7, 30, 272, 12),
    ("RTX 4070 12GB", 8, 9, 11.7, 58, 504, 25),
    ("RTX 4080 16GB", 8, 9, 15.6, 97, 717, 25),
    ("RTX 4090 24GB", 8, 9, 23.5, 165, 1008, 25),
    ("H100 80GB", 9, 0, 79.1, 989, 3350, 50),
    ("H100 94GB", 9, 0, 93.0, 835, 3900, 50),
    ("H200 141GB", 9, 0, 139.7, 989, 4800, 50),
    ("B200 180GB", 10, 0, 178.3, 2250, 8000, 50),
    ("RTX 5070 12GB", 12, 0, 11.5, 62, 672, 50),
    ("RTX 5080 16GB", 12, 0, 15.4, 113, 960, 50),
    ("RTX 5090 32GB", 12, 0, 31.3, 210, 1792, 50),
)
_CARDS = [Card(name, (major, minor), int(size * _GiB)) for name, major, minor, size, *_ in _TABLE]
_RATES = {
    name: Rates(f"the {name}", flops * 1e12, memory * 1e9, link * 1e9) for name, *_, flops, memory, link in _TABLE
}
# Nominal. Its link is a copy to the page cache.
_CPU = Rates("a few CPU cores", flops=200e9, memory=100e9, link=6.25e9, disk=6.25e9, launches=2e6)
_SIZE = re.compile(r"(?<![a-z0-9.])(\d+(?:\.\d+)?) ?([gm]i?b)\b")
_NOISE = re.compile(r"\b(nvidia|geforce|tesla|rtx|sxm\d?|pcie|hbm\de?)(?![a-z])|[^a-z0-9]")


def rates_of(device: torch.device) -> Rates:
    """A card that is not in the table counts as an H100."""
    if device.type == "cpu":
        return _CPU
    with contextlib.suppress(ValueError):
        return _RATES[named(_SIZE.sub("", torch.cuda.get_device_name(device).lower())).name]
    return _RATES["H100 80GB"]


def choose(gpu: str | None) -> Card:
    if gpu is not None:
        return named(gpu)
    if not torch.cuda.is_available():
        return named("A100")._replace(name="A100", is_limited=False)
    present = torch.cuda.get_device_properties(0)
    return Card(present.name, (present.major, present.minor), present.total_memory)


def named(gpu: str) -> Card:
    """By a name such as "H100" or "NVIDIA A100-SXM4-40GB". With a size that the table lacks, it has just that much."""
    if not isinstance(gpu, str):
        raise TypeError(f'gpu is the name of a card, such as "H100", not {gpu!r}.')
    model, size = _parts(gpu)
    cards = [card for card in _CARDS if _parts(card.name)[0] == model]
    if not cards:
        known = ", ".join(dict.fromkeys(card.name.rpartition(" ")[0] for card in _CARDS))
        raise ValueError(f'no card is known as {gpu!r}. Choose from {known}. A size may follow, as in "A100 40GB".')
    listed = next((card for card in cards if size in ("", _parts(card.name)[1])), None)
    # A card's gigabytes are binary.
    return listed or Card(gpu, cards[0].capability, parse_size(f"{size[:-1]}ib"))


def _parts(name: str) -> tuple[str, str]:
    size = _SIZE.search(name.lower())
    return _NOISE.sub("", _SIZE.sub("", name.lower())), f"{size[1]}{size[2][0]}b" if size else ""
