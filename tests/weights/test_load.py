import json
import os
import subprocess
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import torch_memkit as memkit
from tests.support import MiB, assert_same, assert_same_module, both_ways
from tests.weights.models import bytes_read, lazily, network, saved_and_bound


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
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}, indent=1))
    return folder / "model.safetensors.index.json"


def save_views(state, path):
    flat = torch.cat([torch.zeros(3), state["0.weight"].t().flatten(), state["0.bias"]])
    torch.save({**state, "0.weight": flat[3:259].view(16, 16).t(), "0.bias": flat[259:]}, path)


FORMATS = {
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


def test_a_real_model_keeps_its_aliases_hooks_and_optimizer(tmp_path):
    model, saved, calls = network(), network(), []
    torch.save(saved.state_dict(), tmp_path / "weights.pt")
    alias, optimizer = model[0].weight.detach(), torch.optim.SGD(model.parameters(), 1)
    model[2].weight.register_hook(calls.append)
    memkit.lazy_load(model, tmp_path)
    assert_same(alias, saved[0].weight.detach())
    for net, step in ((model, optimizer), (saved, torch.optim.SGD(saved.parameters(), 1))):
        net(torch.eye(16)).exp().sum().backward()
        step.step()
    assert len(calls) == 1
    assert_same_module(model, saved)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_the_model_keeps_its_dtype_unless_parameters_are_given_one(dtype, tmp_path):
    state = network().half().state_dict()
    del state["0.bias"]
    save_file(state, tmp_path / "half.safetensors")
    lazy, eager = both_ways(network)
    assert memkit.lazy_load(lazy, tmp_path, strict=False, dtype=dtype).missing_keys == ["0.bias"]
    eager.load_state_dict(state, strict=False)
    for weight in eager.parameters():
        weight.data = weight.data.to(dtype)
    assert all(map(memkit.is_lazy, lazy.parameters()))
    assert_same_module(lazy, eager)


@pytest.mark.parametrize("key_map", [{"w": "weight"}, lambda name: {"w": "weight"}.get(name, name)])
def test_key_map_renames_and_the_rest_is_reported(key_map, tmp_path):
    save_file({"w": torch.ones(2, 2), "extra": torch.ones(1)}, tmp_path / "a.safetensors")
    model = nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match="missing: bias\n  unexpected: extra"):
        memkit.lazy_load(model, tmp_path, key_map=key_map)
    result = memkit.lazy_load(model, tmp_path, key_map=key_map, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["bias"], ["extra"]) and model.weight.sum() == 4
    with pytest.raises(ValueError, match="both stand for the model's 'weight'"):
        memkit.lazy_load(model, tmp_path, key_map=lambda name: "weight")


def test_a_wrong_shape_is_an_error_at_once_and_nothing_changes(tmp_path):
    save_file({**network().state_dict(), "2.weight": torch.ones(16, 17)}, tmp_path / "a.safetensors")
    lazy, eager = both_ways(network)
    with pytest.raises(
        RuntimeError, match=r"2\.weight has shape \(16, 17\) in the checkpoint and \(16, 16\) in the model"
    ):
        memkit.lazy_load(lazy, tmp_path, strict=False, dtype=torch.half)
    assert_same_module(lazy, eager)


def test_a_meta_model_is_refused_with_advice(tmp_path):
    saved_and_bound(network, tmp_path)
    with pytest.raises(RuntimeError, match=r"meta device\. Build the model inside memkit\.lazy_alloc"):
        memkit.lazy_load(network().to("meta"), tmp_path)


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
    "the limit is": lambda path: path.write_bytes((2**40).to_bytes(8, "little") + b"{}"),
    "JSON is damaged": lambda path: path.write_bytes(header(b'{"a": \xff')),
    "nested too deeply": lambda path: path.write_bytes(header(b'{"a":' + b"[" * 10**6)),
    "twice": lambda path: path.write_bytes(header(b'{"a": 1, "a": 2}')),
    "needs a dtype, a shape": lambda path: path.write_bytes(header({"a": entry(shape=[-1])})),
    "not supported": lambda path: path.write_bytes(header({"a": entry(dtype="F5")}, bytes(4))),
    "does not fit F32": lambda path: path.write_bytes(header({"a": entry(shape=[2])}, bytes(4))),
    "overlaps": lambda path: path.write_bytes(header({"a": entry(), "b": entry(2, 6)}, bytes(6))),
    "after its last tensor": lambda path: path.write_bytes(header({"a": entry()}, bytes(5))),
    "more than weights": lambda path: torch.save({"a": Payload()}, path),
    "entry 'model' is a": lambda path: torch.save({"model": network().state_dict()}, path),
    "not a state dict": lambda path: torch.save(torch.ones(1), path),
    "not a regular file": lambda path: (path.unlink(), os.mkfifo(path)),
}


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


def test_the_hub_caches_links_are_followed(tmp_path):
    model, saved = lazily(network), network()
    folder = save_shards(saved.state_dict(), tmp_path / "models--a--b" / "snapshots" / "123").parent
    (folder / "../../blobs").mkdir()
    for file in list(folder.iterdir()):
        file.rename(folder / "../../blobs" / file.name)
        file.symlink_to(f"../../blobs/{file.name}")
    memkit.lazy_load(model, folder)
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


@pytest.mark.parametrize(("save", "load"), [(torch.save, torch.load), (save_file, load_file)])
def test_saving_over_the_bound_file_keeps_the_old_weights_and_writes_a_whole_file(save, load, tmp_path):
    saved, path = network(), tmp_path / "weights"
    save(saved.state_dict(), path)
    saving, bystander = lazily(network), lazily(network)
    memkit.lazy_load(saving, path), memkit.lazy_load(bystander, path)
    saving[0].bias.data.fill_(5)
    save(saving.state_dict(), path)
    assert_same_module(bystander, saved)
    saved[0].bias.data.fill_(5)
    assert_same_module(saving, saved)
    assert all(torch.equal(tensor, saved.state_dict()[key]) for key, tensor in load(path).items())


@pytest.mark.parametrize("command", [": > model.safetensors", "rm model.safetensors"])
def test_another_process_may_overwrite_or_delete_the_file(command, tmp_path):
    model, saved = saved_and_bound(network, tmp_path)
    subprocess.run(command, shell=True, cwd=tmp_path, check=True, timeout=30)
    assert_same_module(model, saved)


@pytest.mark.parametrize("change", [lambda file: file.truncate(600), lambda file: file.write(bytes(3000))])
def test_a_change_that_cannot_be_held_back_is_an_error(change, tmp_path):
    model, path = lazily(network), tmp_path / "model.safetensors"
    save_file(network().state_dict(), path)
    os.utime(path, (0, 0))
    with path.open("r+b") as writer:  # A file that is open for writing cannot be leased.
        memkit.lazy_load(model, path)
        change(writer)
    with pytest.raises(RuntimeError, match=r"model\.safetensors has changed since"):
        model(torch.ones(2, 16))
    assert memkit.is_lazy(model[0].weight)
