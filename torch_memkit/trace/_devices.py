"""Where each recorded device's tensors go."""

import os

import torch

from torch_memkit.trace._nodes import Node
from torch_memkit.trace._values import views_in

CPU = torch.device("cpu")


class Devices:
    def __init__(self, nodes: list[Node], requested: torch.device | None) -> None:
        names = {view.address[1] for node in nodes for view in views_in([node.inputs, node.outputs])}
        recorded = {name.partition(":")[0] for name in names} - {"", "cpu", "meta"}
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if requested is None and accelerator is not None and accelerator.type in recorded:
            requested = choose(accelerator)
        self.target = requested or CPU
        self._host = CPU if recorded else self.target

    def place(self, recorded: str) -> torch.device:
        """An accelerator's job keeps its host tensors on the host. A CPU job moves whole."""
        return torch.device("meta") if recorded == "meta" else self._host if recorded == "cpu" else self.target


def choose(device: torch.device | str | int) -> torch.device:
    """A device that exists here, with its index."""
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"{device!r} is not a device. Write it like 'cpu' or 'cuda:1'.") from error
    if device.type == "cpu":
        return CPU
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator is not None and accelerator.type == device.type else 0
    index: int | None = device.index
    if index is None and count:
        index = int(os.environ.get("LOCAL_RANK", torch.accelerator.current_device_index()))
    if index is None or not 0 <= index < count:
        raise ValueError(f"cannot replay on {device}: torch finds {count} such devices here. Use 'cpu'.")
    return torch.device(device.type, index)
