"""What a replay found."""

from dataclasses import dataclass

from torch_memkit._sizes import format_size

_COSTLIEST = 10


@dataclass(frozen=True)
class ReplayReport:
    """Counts and operators' times cover all iterations. `str` of it is the report that the command prints."""

    device: str
    rank: int | None
    peak_bytes: int
    replayed: int
    skipped: dict[str, int]
    skip_reasons: dict[str, str]
    iteration_seconds: list[float]
    allocation_seconds: list[float]
    operator_calls: dict[str, int]
    operator_seconds: dict[str, float]  # The costliest first.

    def __str__(self) -> str:
        where = self.device if self.rank is None else f"{self.device}, rank {self.rank}"
        lines = [
            f"Replayed {self.replayed:,} calls on {where}, and skipped {sum(self.skipped.values()):,}.",
            f"Peak memory: {format_size(self.peak_bytes)}",
            "",
            "Iteration    Seconds  Allocation",
        ]
        for number, pair in enumerate(zip(self.iteration_seconds, self.allocation_seconds, strict=True), 1):
            lines.append(f"{number:>9} {pair[0]:>10.4f} {pair[1]:>11.4f}")
        lines += ["", "    Calls    Seconds  Costliest operators"]
        for name, seconds in list(self.operator_seconds.items())[:_COSTLIEST]:
            lines.append(f"{self.operator_calls[name]:>9,} {seconds:>10.4f}  {name}")
        if self.skipped:
            lines += ["", "  Skipped"]
            lines += [f"{count:>9,}  {name[:100]}: {self.skip_reasons[name]}" for name, count in self.skipped.items()]
        return "\n".join(map(printable, lines))


def printable(text: str) -> str:
    """Names come from the file, and a terminal would obey the control characters in them."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
