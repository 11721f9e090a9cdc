import torch

LAYOUTS = {
    "contiguous": lambda: torch.randn(4, 5),
    "transposed": lambda: torch.randn(4, 5).t(),
    "channels_last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "with_gaps": lambda: torch.randn(6, 9)[1:, ::2],
    "broadcast": lambda: torch.randn(4, 1).expand(2, 4, 3),
    "windows": lambda: torch.arange(20).unfold(0, 4, 2),
    "conjugate": lambda: torch.randn(4, dtype=torch.complex64).conj(),
    "scalar": lambda: torch.tensor(True),
    "empty": lambda: torch.empty(0, 3),
}
