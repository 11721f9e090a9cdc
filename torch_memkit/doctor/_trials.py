"""One small job for each tool, done with it and with plain torch. Each says what it has shown, or raises."""

import copy
import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import torch_memkit as memkit
from torch_memkit._compat import cublas

_WIDTH, _HEADS, _LENGTH = 64, 4, 32


class Unavailable(Exception):
    """This machine lacks something, which is no fault."""


class _Block(nn.Module):
    """Has what real models are made of: grouped-query attention, a convolution, batch norm and dropout."""

    def __init__(self) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _WIDTH // 2)
        self.mix = nn.Sequential(nn.Conv1d(_LENGTH, _LENGTH, 1), nn.BatchNorm1d(_LENGTH), nn.GELU(), nn.Dropout(0.1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Fused attention takes grouped heads only in half precision.
        dtype = torch.float16 if x.is_cuda else x.dtype
        query, key = (
            f(x).unflatten(-1, (-1, _WIDTH // _HEADS)).transpose(1, 2).to(dtype) for f in (self.query, self.key)
        )
        attended = functional.scaled_dot_product_attention(query, key, key, enable_gqa=True)
        mixed: torch.Tensor = self.mix(attended.transpose(1, 2).flatten(2).to(x.dtype))
        return x + mixed


def _model() -> nn.Module:
    torch.backends.cudnn.deterministic = True
    torch.manual_seed(0)
    return nn.Sequential(*(_Block() for _ in range(6)))


def _train(model: nn.Module, device: torch.device) -> list[torch.Tensor]:
    torch.manual_seed(1)
    for _ in range(3):
        model.zero_grad(set_to_none=False)
        model(torch.randn(32, _LENGTH, _WIDTH).to(device)).square().mean().backward()
        with torch.no_grad():  # An optimizer would import torch.compile, which takes seconds.
            for weight in model.parameters():
                weight.sub_(weight.grad, alpha=0.1)  # type: ignore[arg-type]
    return [*model.parameters(), *model.buffers(), torch.rand(3, device=device)]


@functools.cache
def _trained_plainly(device: torch.device) -> list[torch.Tensor]:
    first, second = (_train(_model().to(device), device) for _ in range(2))
    if not _are_same(first, second):
        raise Unavailable("two runs of plain torch differ here, so there is nothing to compare with.")
    return first


def _are_same(ours: Iterable[torch.Tensor], theirs: Iterable[torch.Tensor]) -> bool:
    def bits(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().cpu().flatten().view(torch.uint8)

    pairs = zip(ours, theirs, strict=True)
    return all((a.shape, a.device) == (b.shape, b.device) and torch.equal(bits(a), bits(b)) for a, b in pairs)


def _require(holds: bool, failure: str) -> None:
    if not holds:
        raise AssertionError(failure)


def _require_same(ours: Iterable[torch.Tensor], theirs: Iterable[torch.Tensor]) -> None:
    _require(_are_same(ours, theirs), "the results differ from plain torch's.")


def lazy_tensors(device: torch.device) -> str:
    eager, draws = _model().to(device), torch.rand(3)
    with memkit.lazy_alloc():
        model = _model()
    _require(all(map(memkit.is_lazy, model.parameters())), "weights were made at once.")
    _require_same([torch.rand(3), *memkit.materialize(model, device=device).parameters()], [draws, *eager.parameters()])
    return "a model was born late, with eager's weights"


def lazy_load(device: torch.device) -> str:
    saved = {name: tensor + 1 for name, tensor in _model().state_dict().items()}
    with memkit.lazy_alloc():
        model = _model()
    with tempfile.TemporaryDirectory() as folder:
        torch.save(saved, Path(folder, "weights.pt"))
        memkit.lazy_load(model, folder)
        _require(all(map(memkit.is_lazy, model.parameters())), "the checkpoint was read at once.")
        memkit.materialize(model, device=device)
    _require_same(model.state_dict().values(), [tensor.to(device) for tensor in saved.values()])
    return "a checkpoint was read on first use"


def offload_weights(device: torch.device) -> str:
    if device.type not in ("cpu", "cuda"):
        raise Unavailable("it serves the CPU and CUDA.")
    model = _model()
    memkit.offload_weights(model, sum(weight.nbytes for weight in model.parameters()) // 3, device=device)
    _require_same(_train(model, device), _trained_plainly(device))
    _require(all(map(memkit.is_lazy, model.parameters())), "weights stayed resident.")
    return "trained with a third of the weights resident"


def auto_checkpoint(device: torch.device) -> str:
    expected, model = _trained_plainly(device), _model().to(device)
    plain = memkit.auto_checkpoint(measured := copy.deepcopy(model), "1GiB")
    _train(measured, device)
    workspace = cublas.bytes_of_each_product(device)
    budget = ((plain.predicted_peak or 0) - workspace) * 2 // 3 + workspace
    for offload in (False,) if device.type == "cpu" else (False, True):
        plan = memkit.auto_checkpoint(trained := copy.deepcopy(model), budget, offload=offload)
        _require_same(_train(trained, device), expected)
        _require(offload or bool(plan.extra_flops), "nothing was recomputed.")
    return "trained in two thirds of the memory"


def pinning(device: torch.device) -> str:
    source = torch.randn(64, 64).t()
    with memkit.pinned_alloc():
        born = torch.empty(64, 64).copy_(source)
    copies = [memkit.pin(source), memkit.pin_(source.clone()) if _has_pool() else source, born]
    _require_same([copy.to(device) for copy in copies], [source.to(device)] * 3)
    _require(device.type == "cpu" or copies[0].is_pinned(), "the copy is not pinned.")
    return "copies have their source's values"


def streams(device: torch.device) -> str:
    batches = torch.randn(8, 1 << 16).unbind()
    with memkit.stream_safe(max_pending=0):
        results = [memkit.to_device(memkit.to_device(b, device, non_blocking=True) * 2, "cpu") for b in batches]
    _require_same(results, [batch * 2 for batch in batches])
    memkit.free(doomed := torch.ones(9, device=device))
    try:
        doomed.sum()
    except RuntimeError:
        return "tensors made a round trip, and a freed one raises"
    raise AssertionError("a freed tensor can still be read.")


def loading(device: torch.device) -> str:
    samples = torch.utils.data.TensorDataset(torch.randn(8, 1 << 14))
    expected = [batch.to(device) for (batch,) in torch.utils.data.DataLoader(samples, 2)]
    collated = memkit.prefetch(torch.utils.data.DataLoader(samples, 2, collate_fn=memkit.collate), device)
    loaders: list[Iterable[list[torch.Tensor]]] = [
        collated,
        memkit.DataLoader(samples, 2, num_workers=1, device=device),
    ]
    for loader in loaders:
        _require_same([batch for (batch,) in loader], expected)
    return "collate, prefetch and DataLoader gave torch's batches"


def fit(device: torch.device) -> str:
    if device.type not in ("cpu", "cuda"):
        raise Unavailable("it serves the CPU and CUDA.")
    expected, model = _trained_plainly(device), _model().to(device)
    plan = memkit.fit(model, "min")
    _require_same(_train(model, device), expected)
    _require(bool(plan.moved_bytes), "nothing was moved.")
    return "a model trained with its state moved out"


def budget(device: torch.device) -> str:
    if device.type not in ("cpu", "cuda"):
        raise Unavailable("it serves the CPU and CUDA.")
    expected = _trained_plainly(device)
    with memkit.budget("4MiB", device=device) as handle:
        others = [torch.full((1 << 16,), index, device=device) for index in range(16)]
        _require_same([*_train(_model().to(device), device), others[1][0]], [*expected, torch.tensor(1).to(device)])
    _require(handle.moved_bytes > 0 and handle.peak_bytes <= 4 << 20, f"the budget did not hold. {handle}")
    return "a program that knows nothing of it ran within a budget"


def command() -> str:
    program = "import torch; print(int(sum([torch.ones(1 << 16) for _ in range(16)])[0]))"
    code = "import sys; sys.path.append(sys.argv.pop(1)); from torch_memkit import cli; cli.main()"
    arguments = [str(Path(memkit.__file__).parents[1]), "run", "--budget=1MiB", "--device=cpu", "-"]
    result = subprocess.run([sys.executable, "-c", code, *arguments], input=program, capture_output=True, text=True)
    _require(result.stdout == "16\n" and " of 1.0 MiB on cpu" in result.stderr, result.stderr[-500:])
    return "a script was started within a budget"


def logits(device: torch.device) -> str:
    def gradients(has_budget: bool) -> tuple[list[torch.Tensor], str]:
        torch.manual_seed(0)
        head, hidden = torch.nn.Linear(256, 8209).to(device), torch.randn(512, 256, device=device, requires_grad=True)
        plan = has_budget and memkit.auto_checkpoint(head, "min")
        loss = torch.nn.functional.cross_entropy(head(hidden), torch.arange(512, device=device))
        return [loss.detach(), *torch.autograd.grad(loss, [hidden, *head.parameters()])], str(plan)

    actual, plan = gradients(True)
    _require_same(actual, gradients(False)[0])
    if "Logits: in pieces" in plan:
        return "a head's products have the same bits in blocks"
    return "a head's products have other bits in blocks, so logits of this shape are held once"


def schedule(device: torch.device) -> str:
    def wasteful(x: torch.Tensor) -> torch.Tensor:
        early = [(x * factor).sin() for factor in range(4)]
        return torch.stack([tensor.sum() for tensor in early])

    x = torch.randn(1 << 12, device=device)
    scheduled = memkit.schedule(torch.fx.symbolic_trace(wasteful), x)
    _require_same([scheduled(x)], [wasteful(x)])
    _require(scheduled.meta["peak_after"] < scheduled.meta["peak_before"], "the order was not improved.")
    return "a graph ran in a better order"


def replay(device: torch.device) -> str:
    x = torch.ones(256, 256, device=device)
    with tempfile.TemporaryDirectory() as folder:
        observer = torch.profiler.ExecutionTraceObserver().register_callback(str(Path(folder, "trace.json")))
        observer.start()
        x.sin().cos()
        observer.stop()
        observer.unregister_callback()
        report = memkit.replay(Path(folder, "trace.json"))
    _require((report.replayed, report.peak_bytes) == (2, 3 * x.nbytes), f"the report is wrong:\n{report}")
    return "a trace was replayed, with the peak that it had"


def track(device: torch.device) -> str:
    if device.type not in ("cpu", "cuda"):
        raise Unavailable("it counts the CPU's memory and CUDA's.")
    expected, model = _trained_plainly(device), _model().to(device)
    with memkit.track():
        _require_same(_train(model, device), expected)
    with memkit.track() as record:
        torch.ones(1 << 16, device=device).neg()
    if "was not counted" in record.summary():
        raise Unavailable("this allocator does not report its blocks, so track counts only the CPU's memory.")
    _require(record.peak_bytes == 1 << 19, f"the peak is {record.peak_bytes} bytes, not {1 << 19}.")
    return "a peak was counted to the byte"


def pinned_pool() -> str:
    if not torch.cuda.is_available():
        raise Unavailable("it needs a CUDA device.")
    if not _has_pool():
        reason = "on ROCm" if torch.version.hip else "since the driver refuses to register memory"
        raise Unavailable(f"torch's own allocator pins {reason}, and pin_ raises.")
    return "a tensor was pinned from it"


def _has_pool() -> bool:
    tensor = memkit.empty(1024, pin_memory=True)
    return tensor.is_pinned() and memkit.pinned.stats()["active_requests.current"] > 0


ON_EACH_DEVICE: dict[str, Callable[[torch.device], str]] = {
    "lazy tensors": lazy_tensors,
    "lazy_load": lazy_load,
    "offload_weights": offload_weights,
    "auto_checkpoint": auto_checkpoint,
    "logits in pieces": logits,
    "fit": fit,
    "budget": budget,
    "pinning": pinning,
    "streams": streams,
    "loading data": loading,
    "schedule": schedule,
    "replay": replay,
    "track": track,
}
