"""Checkpoint files and folders as people have them, against torch.load and the safetensors library."""

import argparse
import collections
import gzip
import json
import os
import zipfile

import numpy
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.serialization import config

import torch_memkit as memkit
from tests.support import MiB, assert_same, assert_same_module, bits
from tests.weights.models import bytes_read, lazily, network


def repacked(compression):
    def save(state, path):
        torch.save(state, path)
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w", compression) as archive:
            for name in sorted(members, reverse=True):
                archive.writestr(name, members[name])

    return save


def save_shards(state, folder, save=save_file):
    folder.mkdir(exist_ok=True, parents=True)
    places = {key: f"part-{index % 2}" for index, key in enumerate(state)}
    for name in set(places.values()):
        save({key: state[key] for key in state if places[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {"loss": torch.nan}, "weight_map": places}, indent=1)
    )
    return folder / "model.safetensors.index.json"


def save_views(state, path):
    flat = torch.cat([torch.zeros(3), state["0.weight"].t().flatten(), state["0.bias"]])
    torch.save({**state, "0.weight": flat[3:259].view(16, 16).t(), "0.bias": flat[259:]}, path)


def save_without_checksums(state, path):
    with config.patch({"save.compute_crc32": False}):
        torch.save(state, path)


def save_indented(state, path):
    save_file(state, path)
    size, rest = int.from_bytes(path.read_bytes()[:8], "little"), path.read_bytes()[8:]
    path.write_bytes(header(b" \n" + rest[:size], rest[size:]))


FORMATS = {
    "indented": (save_indented, True),
    "no_checksums": (save_without_checksums, True),
    "safetensors": (save_file, True),
    "torch": (torch.save, True),
    "views": (save_views, True),
    "shards": (save_shards, True),
    "torch_shards": (lambda state, path: save_shards(state, path, torch.save), True),
    "legacy": (lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False), False),
    "compressed": (repacked(zipfile.ZIP_DEFLATED), False),
    "reordered": (repacked(zipfile.ZIP_STORED), False),
}


@pytest.mark.parametrize("born", ["lazy", "real"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_saved_weights(name, born, tmp_path):
    (save, stays_lazy), saved = FORMATS[name], network()
    save(saved.state_dict(), tmp_path / "My Weights")
    model = lazily(network) if born == "lazy" else network()
    weight = model[0].weight
    if name == "legacy" and torch.__version__ >= "2.16":
        with pytest.raises(ValueError, match=r"before torch 1\.6, which torch 2\.\d+.* no longer reads safely"):
            memkit.lazy_load(model, tmp_path / "My Weights")
        return
    assert memkit.lazy_load(model, str(tmp_path / "My Weights")) == ([], [])
    assert weight is model[0].weight and (memkit.is_lazy(weight) or not stays_lazy)
    assert_same_module(model, saved)


def header(entries, data=b""):
    text = entries if isinstance(entries, bytes) else json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(begin=0, end=4, **changes):
    return {"dtype": "F32", "shape": [1], "data_offsets": [begin, end], **changes}


class Payload:
    def __reduce__(self):
        return print, ("this must not run",)


DAMAGE = {
    "is empty": lambda path: path.write_bytes(b""),
    "Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\r\noid sha256:0\r\n"),
    "neither a safetensors": lambda path: path.write_text("<!DOCTYPE html><title>Not found</title>"),
    "cut short: its header": lambda path: os.truncate(path, 20),
    "cut short: '.*' ends at byte": lambda path: os.truncate(path, path.stat().st_size - 1),
    "cut short or damaged": lambda path: (torch.save(network().state_dict(), path), os.truncate(path, 2000)),
    "not where it is listed": lambda path: (
        torch.save(network().state_dict(), path),
        path.write_bytes(b"PK\x03\x04" + path.read_bytes()[4:].replace(b"PK\x03\x04", bytes(4))),
    ),
    "the limit is": lambda path: path.write_bytes((2**40).to_bytes(8, "little") + b"{}"),
    "JSON is damaged": lambda path: path.write_bytes(header(b'{"a": \xff')),
    "nested too deeply": lambda path: path.write_bytes(header(b'{"a":' + b"[" * 10**6)),
    "twice": lambda path: path.write_bytes(header(b'{"a": 1, "a": 2}')),
    "needs a dtype, a shape": lambda path: path.write_bytes(header({"a": entry(shape=[-1])})),
    "not supported": lambda path: path.write_bytes(header({"a": entry(dtype="F5")}, bytes(4))),
    "does not fit F32": lambda path: path.write_bytes(header({"a": entry(shape=[2])}, bytes(4))),
    "overlaps": lambda path: path.write_bytes(header({"a": entry(), "b": entry(2, 6)}, bytes(6))),
    "after its last tensor": lambda path: path.write_bytes(header({"a": entry()}, bytes(5))),
    "more than weights.* allow (builtins.)?print": lambda path: torch.save({"a": Payload()}, path),
    "refuses it: Unsupported operand": lambda path: torch.save({}, path, pickle_protocol=4),
    "even last dimension": lambda path: path.write_bytes(
        header({"a": entry(0, 3, dtype="F4", shape=[2, 3])}, bytes(3))
    ),
    "not a JSON object": lambda path: path.write_bytes(header(b" " * 100 + b"[]")),
    "gzip": lambda path: path.write_bytes(gzip.compress(path.read_bytes())),
    "not one from torch.save": lambda path: (numpy.savez(path.parent / "a", 1), (path.parent / "a.npz").rename(path)),
    "key 1 is not a name": lambda path: torch.save({1: torch.ones(1)}, path),
    "entry 'model' is a": lambda path: torch.save({"model": network().state_dict()}, path),
    "not a state dict": lambda path: torch.save(torch.ones(1), path),
    "not a regular file": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_is_named_with_its_cause(cause, tmp_path, capsys):
    save_file(network().state_dict(), path := tmp_path / "model.safetensors")
    DAMAGE[cause](path)
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*{cause}"):
        memkit.lazy_load(network(), tmp_path)
    assert not capsys.readouterr().out


def test_folders_that_are_empty_or_ambiguous_say_so(tmp_path):
    with pytest.raises(FileNotFoundError, match="has no checkpoint"):
        memkit.lazy_load(network(), tmp_path)
    for name in ("a.SafeTensors", "b.safetensors"):
        save_file(network().state_dict(), tmp_path / name)
    with pytest.raises(ValueError, match=r"several checkpoints \(a\.SafeTensors, b\.safetensors\)"):
        memkit.lazy_load(network(), tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows_reads_the_same(encoding, tmp_path):
    model, saved = lazily(network), network()
    index = save_shards(saved.state_dict(), tmp_path)
    index.write_bytes(index.read_text().replace("\n", "\r\n").encode(encoding))
    index.rename(index.with_name(index.name.upper()))
    memkit.lazy_load(model, tmp_path)
    assert_same_module(model, saved)


@pytest.mark.parametrize("name", ["../outside", "{root}/outside", "link"])
def test_an_index_cannot_name_a_file_outside_its_folder(name, tmp_path):
    index = save_shards(network().state_dict(), tmp_path / "model")
    (index.parent / "part-0").rename(tmp_path / "outside")
    (index.parent / "link").symlink_to(tmp_path / "outside")
    index.write_text(index.read_text().replace("part-0", name.format(root=tmp_path)))
    with pytest.raises(ValueError, match="outside its folder"):
        memkit.lazy_load(network(), index.parent)


@pytest.mark.parametrize("blobs", ["../../blobs", "../../../blobs"])
@pytest.mark.parametrize("whose", ["the cache's", "the user's"])
def test_links_into_the_hub_cache_are_followed(whose, blobs, tmp_path):
    model, saved = lazily(network), network()
    folder = save_shards(saved.state_dict(), tmp_path / "hub" / "models--a--b" / "snapshots" / "123").parent
    (folder / blobs).mkdir()
    for file in list(folder.iterdir()):
        file.rename(folder / blobs / file.name)
        file.symlink_to(f"{blobs}/{file.name}")
    (own := tmp_path / "own").mkdir()
    for file in folder.iterdir():
        (own / file.name).symlink_to(file)
    memkit.lazy_load(model, own if whose == "the user's" else folder)
    assert_same_module(model, saved)


def test_a_checkpoint_larger_than_memory_binds_and_only_what_is_touched_is_read(tmp_path):
    rows, width = 2**20, 2**15
    entries = {"weight": entry(0, 4 * rows * width, shape=[rows, width])}
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(header(entries))
        file.seek(4 * (rows - 1) * width, os.SEEK_CUR)
        file.write(torch.ones(width).numpy().tobytes())
    model, before = lazily(lambda: nn.Embedding(rows, width)), bytes_read()
    memkit.lazy_load(model, tmp_path)
    assert model.weight[-2:].sum() == width and bytes_read() - before < MiB


FOLDERS = {
    "x.bin": ["x.fp16.safetensors"],
    "x.safetensors": ["x.fp16.safetensors", "x.ema.safetensors", "x.bin"],
    "x.v2.pt": ["x.v2.fp16.safetensors"],
    "model.fp16.safetensors": ["training_args.bin", "optimizer.pt"],
    "pytorch_model.bin": ["model.fp16.safetensors"],
    "epoch=3-step=7.ckpt": [],
}


@pytest.mark.parametrize("main", FOLDERS)
def test_a_folder_stands_for_its_main_file(main, tmp_path):
    for name in (main, *FOLDERS[main]):
        (save_file if name.endswith("safetensors") else torch.save)({name: torch.ones(1)}, tmp_path / name)
    assert list(memkit.load(tmp_path)) == [main]


def test_a_shard_is_not_taken_for_the_whole(tmp_path):
    save_file(network().state_dict(), tmp_path / "model-00001-of-00002.safetensors")
    with pytest.raises(ValueError, match="neither the other shards nor their index"):
        memkit.load(tmp_path)


def test_every_dtype_is_read_and_aligned_as_by_safetensors(tmp_path):
    names = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 "
    names += "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
    stored = {name: (torch.arange(48).view(2, 24) % 3 == 0).view(getattr(torch, name)) for name in names.split()}
    save_file({**stored, "empty": torch.ones(0, 3), "scalar": torch.tensor(2.0)}, tmp_path / "a.safetensors")
    ours, theirs = memkit.load(tmp_path), load_file(tmp_path / "a.safetensors")
    assert list(ours) == list(theirs) and all(memkit.is_lazy(ours[name]) for name in stored)
    for name in stored:
        assert (ours[name].dtype, ours[name].shape) == (theirs[name].dtype, theirs[name].shape)
        assert ours[name].data_ptr() % 64 == theirs[name].data_ptr() % 64
        assert torch.equal(ours[name].view(torch.uint8), theirs[name].view(torch.uint8))
    assert ours["empty"].shape == (0, 3) and ours["scalar"].item() == 2


def test_a_training_checkpoint_resumes_and_its_weights_are_not_read(tmp_path):
    def step(model, optimizer):
        model(torch.eye(512)[:4]).exp().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    trained = network(512)
    step(trained, first := torch.optim.AdamW(trained.parameters()))
    torch.save({"model": trained.state_dict(), "optimizer": first.state_dict(), "step": 7}, tmp_path / "last.pt")
    model = lazily(lambda: network(512))
    second = torch.optim.AdamW(model.parameters())
    memkit.load(tmp_path)  # The first call imports.
    before, stored = bytes_read(), memkit.load(tmp_path)
    model.load_state_dict(stored["model"])
    assert bytes_read() - before < MiB / 4 and all(map(memkit.is_lazy, model.parameters()))
    assert stored["step"] == 7 and stored["model"]._metadata == trained.state_dict()._metadata
    second.load_state_dict(stored["optimizer"])
    step(model, second), step(trained, first)
    assert_same_module(model, trained)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("inside", [False, True])
def test_load_state_dict_into_a_lazy_model_reads_nothing_and_keeps_its_alignment(inside, dtype, tmp_path):
    eager = network(512)
    save_indented(eager.state_dict(), tmp_path / "a.safetensors")
    model, stored = lazily(lambda: network(512).to(dtype)), memkit.load(tmp_path)
    before = bytes_read()
    lazily(lambda: model.load_state_dict(stored)) if inside else model.load_state_dict(stored)
    assert bytes_read() - before < 1024 and all(map(memkit.is_lazy, model.parameters()))
    assert_same_module(model, eager.to(dtype))
    assert {weight.data_ptr() % 64 for weight in model.parameters()} == {0}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_lightning_checkpoint_is_read(tmp_path):
    import lightning

    class Learner(lightning.LightningModule):
        def __init__(self, width=16):
            super().__init__()
            self.save_hyperparameters()
            self.net = network(width)

        def training_step(self, batch):
            return self.net(batch).exp().sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    lightning.Trainer(max_steps=1, default_root_dir=tmp_path, **quiet).fit(trained := Learner(), iter([torch.eye(16)]))
    stored = memkit.load(tmp_path / "checkpoints")
    model = lazily(lambda: Learner(**stored["hyper_parameters"]))
    model.load_state_dict(stored["state_dict"])
    assert stored["global_step"] == 1 and memkit.is_lazy(stored["optimizer_states"]) and memkit.is_lazy(model)
    assert_same_module(model, trained)


def test_tensors_are_found_wherever_a_pickle_can_hold_them(tmp_path):
    weight, flat = nn.Parameter(torch.rand(3)), torch.rand(12)
    weight.note = torch.rand(2)
    saved = collections.OrderedDict(twice=(weight, [weight]), views=[flat[2:8].view(2, 3).t(), flat], keyed={flat: 1})
    saved["options"], saved.attribute = argparse.Namespace(scale=torch.rand(1)), torch.rand(4)
    torch.save(saved, tmp_path / "a.pt")

    def tensors(held):
        others = held["twice"][0].note, *held["keyed"], held["options"].scale, held.attribute
        return [held["twice"][0], *held["views"], *others]

    with torch.serialization.safe_globals([argparse.Namespace]):
        ours, theirs = memkit.load(tmp_path), torch.load(tmp_path / "a.pt", weights_only=True)
    assert all(map(memkit.is_lazy, tensors(ours))) and ours["twice"][0] is ours["twice"][1][0]
    for stored in (ours, theirs):
        stored["views"][0].mul_(2)
        stored["twice"][0].register_hook(lambda gradient: 3 * gradient)
        stored["twice"][0].sum().backward()
    assert_same(ours["twice"][0].grad, theirs["twice"][0].grad)
    for actual, expected in zip(tensors(ours), tensors(theirs), strict=True):
        assert type(actual) is type(expected) and actual._base is None
        assert_same(actual, expected)


UNUSUAL = {
    "quantized": (lambda: torch.quantize_per_tensor(torch.rand(4), 0.1, 3, torch.qint8), torch.dequantize),
    "sparse": (lambda: torch.eye(3).to_sparse(), torch.Tensor.to_dense),
    "conjugate": (lambda: torch.rand(3, dtype=torch.complex64).conj(), torch.resolve_conj),
    "storage": (lambda: torch.rand(3).untyped_storage(), lambda storage: torch.tensor(list(storage.untyped()))),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", UNUSUAL)
def test_a_file_with_an_unusual_tensor_is_read_as_by_torch(name, tmp_path):
    make, dense = UNUSUAL[name]
    torch.save({"plain": torch.rand(3), "unusual": make()}, tmp_path / "a.pt")
    ours, theirs = memkit.load(tmp_path), torch.load(tmp_path / "a.pt", weights_only=True)
    assert_same(ours["plain"], theirs["plain"])
    assert torch.equal(bits(dense(ours["unusual"])), bits(dense(theirs["unusual"])))
