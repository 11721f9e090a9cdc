"""Finding a checkpoint's files: one file, a shard index, or a folder as the Hugging Face Hub lays it out."""

import os
from pathlib import Path

import torch

from torch_memkit.weights._files import LARGEST_JSON, open_regular, parse_json, read_file

# In the order in which transformers prefers them.
_USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def read_checkpoint(path: Path) -> dict[str, torch.Tensor]:
    if path.is_dir():
        path = _entry_point(path)
    return _read_shards(path) if path.suffix.lower() == ".json" else read_file(path)


def _entry_point(folder: Path) -> Path:
    files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    tiers = [[path for path in files if path.name.lower() == name] for name in _USUAL_NAMES]
    tiers += [[path for path in files if path.name.lower().endswith(end)] for end in (".index.json", ".safetensors")]
    tiers.append([path for path in files if path.suffix.lower() in (".bin", ".pt", ".pth")])
    candidates = next(filter(None, tiers), None)
    if candidates is None:
        raise FileNotFoundError(f"{folder} has no checkpoint: no .safetensors, .bin, .pt or .pth file, and no index.")
    if len(candidates) > 1:
        names = ", ".join(path.name for path in candidates[:5])
        raise ValueError(f"{folder} has several checkpoints ({names}) and no index of them. Give the path of one.")
    return candidates[0]


def _read_shards(index: Path) -> dict[str, torch.Tensor]:
    with open_regular(index) as file:
        text = file.read(LARGEST_JSON + 1)
    try:
        if len(text) > LARGEST_JSON:
            raise ValueError(f"it is larger than the limit of {LARGEST_JSON} bytes.")
        if text.startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer. Run `git lfs pull`.")
        match parse_json(text):
            case {"weight_map": dict(places)} if all(isinstance(name, str) for name in places.values()):
                paths = {name: _shard_path(index.parent, name) for name in dict.fromkeys(places.values())}
            case _:
                raise ValueError('it has no "weight_map" from keys to file names.')
    except ValueError as error:
        raise ValueError(f"cannot read {index}: {error}") from error
    shards = {name: read_file(path) for name, path in paths.items()}
    for key, name in places.items():
        if key not in shards[name]:
            raise ValueError(f"{index} puts {key!r} in {name}, which does not have it.")
    return {key: shards[name][key] for key, name in places.items()}


def _shard_path(folder: Path, name: str) -> Path:
    path, home = folder / name, Path(os.path.realpath(folder))
    # The Hub's cache keeps the files of <cache>/<repository>/snapshots/<revision> in folders named blobs.
    caches = [parent.parent.parent for parent in home.parents if parent.name == "snapshots"]
    target = Path(os.path.realpath(path))
    is_blob = any(target.is_relative_to(cache) and "blobs" in target.relative_to(cache).parts for cache in caches)
    if Path(name).is_absolute() or ".." in Path(name).parts or not (target.is_relative_to(home) or is_blob):
        raise ValueError(f"it names {name!r}, which lies outside its folder.")
    return path
