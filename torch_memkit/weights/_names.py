"""Matching a checkpoint's names with a model's, the way Hub checkpoints need it."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import torch

KeyMap = Mapping[str, str] | Callable[[str], str]

# Names from older versions of transformers and torch.
_OLD_ENDINGS = {
    ".gamma": ".weight",
    ".beta": ".bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}
# Constants that older versions stored, and that models now compute.
_STALE = r"(^|\.)(attn\.bias|attention\.bias|masked_bias|position_ids|rotary_emb\.inv_freq)$"
# Batch norm's own loading does without it.
_OPTIONAL = r"(^|\.)num_batches_tracked$"


class LoadResult(NamedTuple):
    """The names that `lazy_load` found no match for."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def match_names(
    module: torch.nn.Module, targets: Mapping[str, object], stored: Collection[str], key_map: KeyMap | None
) -> tuple[dict[str, str], LoadResult]:
    """For each of the model's keys that the checkpoint has, its name there; and what is left on both sides."""
    prefix = getattr(module, "base_model_prefix", "")
    unsaved_buffers = {name for name, _ in module.named_buffers(remove_duplicate=False)} - set(targets)
    stale = _patterns(module, "_keys_to_ignore_on_load_unexpected", _STALE)
    found: dict[str, str] = {}
    unexpected = []
    for name in stored:
        renamed = (
            name if key_map is None else key_map.get(name, name) if isinstance(key_map, Mapping) else key_map(name)
        )
        if not isinstance(renamed, str):
            raise TypeError(f"key_map turned {name!r} into {renamed!r}, which is not a name.")
        spellings = list(_spellings(renamed, prefix))
        key = next((spelling for spelling in spellings if spelling in targets), None)
        if key is None:
            if not any(spelling in unsaved_buffers or stale.search(spelling) for spelling in spellings):
                unexpected.append(name)
        elif found.setdefault(key, name) != name:
            raise ValueError(f"the checkpoint's {found[key]!r} and {name!r} both stand for the model's {key!r}.")

    # A tied weight is stored under one of its names.
    bound = {id(targets[key]) for key in found}
    optional = _patterns(module, "_keys_to_ignore_on_load_missing", _OPTIONAL)
    missing = [key for key, target in targets.items() if id(target) not in bound and not optional.search(key)]
    return found, LoadResult(missing, unexpected)


def _spellings(name: str, prefix: str) -> Iterator[str]:
    modern = [name.removesuffix(old) + new for old, new in _OLD_ENDINGS.items() if name.endswith(old)]
    for spelling in (name, *modern):
        yield spelling
        if prefix:
            yield from (f"{prefix}.{spelling}", spelling.removeprefix(f"{prefix}."))


def _patterns(module: torch.nn.Module, attribute: str, always: str) -> re.Pattern[str]:
    """With those that a transformers model declares."""
    return re.compile("|".join(f"(?:{pattern})" for pattern in [always, *(getattr(module, attribute, None) or ())]))
