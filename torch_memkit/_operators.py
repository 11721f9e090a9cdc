"""The table of what operators do, which the extension reads too. `csrc/torch/ops/table.h` has it, and its format."""

import collections
import functools
import re

from torch_memkit._native.build import SOURCES

_TRAINING = ("training", "train", "use_input_stats")


def is_listed(fact: str, name: str, overload: str = "") -> bool:
    """Whether the table has the operator, such as "aten::add", under `fact`."""
    names, prefixes = _table()[fact]
    return name in names or f"{name}.{overload}" in names or name.startswith(prefixes)


def is_hidden_state(name: str, argument: str) -> bool:
    """Whether the operator writes that argument in training, though its schema does not say so."""
    return is_listed("updates_state", name) and (argument.startswith("running_") or argument == "dropout_state")


def is_training(arguments: dict[str, object]) -> bool:
    return all(arguments.get(switch) is not False for switch in _TRAINING)


@functools.cache
def _table() -> dict[str, tuple[set[str], tuple[str, ...]]]:
    text = (SOURCES / "torch" / "ops" / "table.h").read_text("utf-8").partition('R"table(')[2].partition(')table"')[0]
    rows: dict[str, list[str]] = collections.defaultdict(list)
    fact = ""
    for word in re.sub("#.*", "", text).split():
        if word.endswith(":"):
            fact = word[:-1]
        else:
            stem = f"aten::{word.removesuffix('+')}"
            rows[fact] += [stem, f"{stem}_"] if word.endswith("+") else [stem]
    return {fact: (set(row), tuple(name[:-1] for name in row if name.endswith("*"))) for fact, row in rows.items()}
