"""The public names are frozen. A change to this text may only add to it."""

import dataclasses
import inspect
import re

import pytest
from expecttest import assert_expected_inline

import torch_memkit as memkit
from tests.support import ROOT
from torch_memkit import cli
from torch_memkit.budgeting import Budget
from torch_memkit.checkpoint import CheckpointPlan
from torch_memkit.data._prefetch import Prefetcher
from torch_memkit.fitting import FitPlan
from torch_memkit.trace import ReplayReport
from torch_memkit.tracking import MemoryRecord
from torch_memkit.weights._names import LoadResult
from torch_memkit.weights._offload import OffloadHandle

FUNCTIONS = {name: getattr(memkit, name) for name in memkit.__all__ if name != "pinned"}
FUNCTIONS |= {f"pinned.{name}": getattr(memkit.pinned, name) for name in memkit.pinned.__all__}


def call(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def members(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    own = [call(name, value) if inspect.isfunction(value) else name for name, value in vars(kind).items()]
    return [f"{kind.__name__}.{member}" for member in fields + own if not member.startswith("_")]


def usage(capsys, *command):
    with pytest.raises(SystemExit):
        cli.main([*command, "--help"])
    return " ".join(capsys.readouterr().out.split("\n\n")[0].split()[1:])


def test_the_public_names_and_their_signatures(capsys):
    lines = [call(name, function) for name, function in FUNCTIONS.items()]
    for kind in (Budget, CheckpointPlan, FitPlan, LoadResult, MemoryRecord, OffloadHandle, Prefetcher, ReplayReport):
        lines += members(kind)
    lines += [usage(capsys, command) for command in ("build", "doctor", "replay", "run", "track")]
    assert_expected_inline(
        "\n".join(lines),
        """\
DataLoader(*args, device=None, **kwargs)
allocation_stream(t)
auto_checkpoint(model, budget, args=None, kwargs=None, *, offload=False)
budget(size=None, *, device=None, spill_dir=None)
collate(batch)
empty(*size, pin_memory=False, **options)
fit(model, budget=None, *, device=None, spill_dir=None)
free(obj)
from_pretrained(cls, name_or_path, **options)
is_lazy(obj)
lazy_alloc()
lazy_load(module, path, *, strict=True, dtype=None, key_map=None)
load(path)
materialize(obj, *, device=None, dtype=None)
offload_weights(module, budget, *, device=None, prefetch=1)
pin(obj)
pin_(obj)
pinned_alloc()
prefetch(loader, device)
record_stream(obj, stream=None)
replay(trace, *, lazy=False, recycle=False, device=None, iterations=1)
schedule(graph_module, *example_inputs)
share(sequence)
stream_role(role, device=None)
stream_safe(max_pending=None)
to_device(obj, device, *, non_blocking=False)
track(*, dry_run=False, gpu=None)
unpin_(obj)
pinned.empty_cache()
pinned.install()
pinned.reserve(size)
pinned.set_limit(size)
pinned.stats()
pinned.uninstall()
Budget.peak_bytes
Budget.moved_bytes
Budget.extra_flops
Budget.remove()
CheckpointPlan.predicted_peak
CheckpointPlan.extra_flops
CheckpointPlan.remove()
FitPlan.predicted_peak
FitPlan.extra_flops
FitPlan.moved_bytes
FitPlan.remove()
LoadResult.missing_keys
LoadResult.unexpected_keys
MemoryRecord.peak_bytes
MemoryRecord.reserved_bytes
MemoryRecord.leaks
MemoryRecord.summary()
MemoryRecord.to_dict()
MemoryRecord.save(path)
OffloadHandle.remove()
ReplayReport.device
ReplayReport.rank
ReplayReport.peak_bytes
ReplayReport.replayed
ReplayReport.skipped
ReplayReport.skip_reasons
ReplayReport.iteration_seconds
ReplayReport.allocation_seconds
ReplayReport.operator_calls
ReplayReport.operator_seconds
torch-memkit build [-h]
torch-memkit doctor [-h]
torch-memkit replay [-h] [--lazy] [--recycle] [--device D] [--iterations N] [--json] TRACE
torch-memkit run [-h] [--budget SIZE] [--device D] [--spill-dir DIR] (SCRIPT | -m MODULE) [ARG...]
torch-memkit track [-h] [--dry-run] [--gpu NAME] [--steps N] [--page FILE] [--json FILE] SCRIPT [ARG...]""",
    )


def test_the_reference_has_every_signature():
    page = (ROOT / "docs" / "api.md").read_text()
    listed = re.findall(r"^\| \[`(.*?)`\]", page, re.MULTILINE)
    assert sorted(listed) == sorted(call(name, function) for name, function in FUNCTIONS.items())
