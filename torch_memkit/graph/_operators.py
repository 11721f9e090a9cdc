"""What an operator does besides computing its result: from its schema, and from what schemas are known to hide."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torch_memkit import _operators as table
from torch_memkit._compat import graphs as compat

_BUILT_IN = {"aten", "prim", "prims"}
_COLLECTIVE = {"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "symm_mem"}


class Traits(NamedTuple):
    names: tuple[str, ...]
    written: tuple[str, ...]
    statistics: tuple[str, ...]
    random: bool
    foreign: bool  # Not torch's own, so it may log, draw numbers or keep state.
    collective: bool
    may_alias: bool
    copies: bool  # `reshape`, `contiguous` and `to` call it for some inputs, and return a view for others.
    prints: bool
    checks: bool  # It exists to raise.


def is_built_in(operator: compat.OpOverload) -> bool:
    return operator.namespace in _BUILT_IN


@functools.cache
def traits(operator: compat.OpOverload) -> Traits:
    schema = compat.schema(operator)
    name = schema.name.partition("::")[2]
    names = tuple(argument.name for argument in schema.arguments)
    written = tuple(a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write)
    foreign = not is_built_in(operator)
    silent = not (foreign or schema.returns or written)
    return Traits(
        names=names,
        written=written,
        statistics=tuple(argument for argument in names if table.is_hidden_state(schema.name, argument)),
        random=torch.Tag.nondeterministic_seeded in operator.tags or "generator" in names,
        foreign=foreign,
        collective=operator.namespace in _COLLECTIVE,
        may_alias=(foreign and bool(schema.returns)) or table.is_listed("returns_alias", schema.name),
        copies=table.is_listed("allocates_and_copies", schema.name),
        prints=silent and name == "_print",
        # torch.export checks metadata before each cast. That fails as any operator does on the wrong input.
        checks=silent and name not in ("_print", "_assert_tensor_metadata"),
    )


def written_values(facts: Traits, arguments: dict[str, Any]) -> Iterator[Any]:
    yield from (arguments.get(name) for name in facts.written)
    if table.is_training(arguments):
        yield from (arguments.get(name) for name in facts.statistics)


def draws(facts: Traits, arguments: dict[str, Any]) -> bool:
    if not facts.random:
        return False
    # Attention is tagged as random whether or not it drops anything. An argument at its default of 0 is left out.
    rate = arguments.get("dropout_p", 0.0) if "dropout_p" in facts.names else None
    return not (isinstance(rate, int | float) and rate == 0)
