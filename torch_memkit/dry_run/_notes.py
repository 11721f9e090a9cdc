"""What a dry run had to assume, for its summary."""

import inspect
import os

import torch

_MOST_OF_A_KIND = 3
_FOREIGN = tuple(os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), torch.__file__))


class Notes:
    def __init__(self) -> None:
        self._details: dict[str, dict[str, None]] = {}
        self.forecast: str | None = None  # Of the latest step's copies, under a budget.

    def add(self, text: str, detail: str | None = None) -> None:
        """The detail is by default the line that is running, outside torch."""
        if len(self._details.get(text, ())) <= _MOST_OF_A_KIND and (detail := detail or _running_line()):
            self._details.setdefault(text, {})[detail] = None

    def lines(self) -> list[str]:
        assumed = [f"{text}: {_listed(list(details))}" for text, details in self._details.copy().items()]
        return [self.forecast.removesuffix("."), *assumed] if self.forecast else assumed


def _listed(details: list[str]) -> str:
    return ", ".join(details[:_MOST_OF_A_KIND]) + ", and more" * (len(details) > _MOST_OF_A_KIND)


def _running_line() -> str | None:
    """None in torch's initializers, which look at their draws, and make the same tensors whatever they see."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_FOREIGN):
        if frame.f_code.co_filename == torch.nn.init.__file__:
            return None
        frame = frame.f_back
    return "inside torch" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
