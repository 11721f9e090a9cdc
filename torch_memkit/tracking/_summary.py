"""The report as a short table of text."""

from torch_memkit.tracking._report import Kind, Report, cells

_MOST_ROWS = 12
_WIDEST_NAME = 52


def summary(report: Report) -> str:
    header = ["Live at the peak", *(kind.heading for kind in Kind), "Total"]
    rows = [[_shortened(name), *cells(sizes)] for name, sizes in report.modules(_MOST_ROWS) + report.totals()]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = ["  ".join([name.ljust(widths[0]), *map(str.rjust, sizes, widths[1:])]) for name, *sizes in (header, *rows)]
    return "\n".join([report.headline, "", *lines, "", *report.notes])


def _shortened(name: str) -> str:
    """The end of a path says the most."""
    return name if len(name) <= _WIDEST_NAME else f"{name[:12]}...{name[15 - _WIDEST_NAME :]}"
