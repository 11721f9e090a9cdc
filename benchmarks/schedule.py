"""schedule beside the traced order and Inductor's reordering: python -m benchmarks.schedule [--all-peers]

Inductor's reordering works only on its own nodes, so the peer is the whole compiler, which also fuses kernels and is
not bit-equal. It takes minutes to compile a graph, so it runs on the first alone unless --all-peers is given.
"""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import GPT2Config, GPT2LMHeadModel

import torch_memkit as memkit
from benchmarks.measure import MiB, interleaved_medians, print_table, profiled_peak, seconds
from torch_memkit.graph._analysis import analyse
from torch_memkit.graph._exact import floor
from torch_memkit.graph._module import Roots

Case = tuple[fx.GraphModule, tuple[Any, ...]]


def observed_resnet(*, exported: bool = False, in_place_relu: bool = True) -> Case:
    """Each activation's running maximum is updated in place, after the last layer."""
    model, images = torchvision.models.resnet50().eval(), torch.randn(8, 3, 224, 224)
    for layer in model.modules():
        if isinstance(layer, torch.nn.ReLU):
            layer.inplace = in_place_relu
    module = torch.export.export(model, (images,)).module() if exported else fx.symbolic_trace(model)
    graph = module.graph
    activations = [node for node in graph.nodes if node.op.startswith("call") and node.users]
    with graph.inserting_before(graph.output_node()):
        for node in activations:
            module.register_buffer(f"{node.name}_max", torch.zeros(()))
            highest = graph.get_attr(f"{node.name}_max")
            graph.call_method("clamp_min_", (highest, graph.call_method("amax", (node,))))
    module.recompile()
    return module, (images,)


def gpt2_step(**settings: Any) -> Case:
    model = GPT2LMHeadModel(GPT2Config(use_cache=False, **settings)).train()
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    tokens = torch.randint(model.config.vocab_size, (1, 16))
    step(tokens)  # Adam makes its state in the first step.
    return make_fx(step, _error_on_data_dependent_ops=False)(tokens), (tokens,)


def observed_chain(count: int) -> Case:
    """Residual blocks, whose activations are all observed at the end."""
    graph = fx.Graph()
    x, highest = graph.placeholder("x"), graph.placeholder("highest")
    activations = []
    for _ in range(count // 5):
        branch = graph.call_function(torch.tanh, (graph.call_function(torch.mul, (x, 0.5)),))
        x = graph.call_function(torch.add, (x, branch))
        activations.append(x)
    for activation in activations:
        graph.call_method("clamp_min_", (highest, graph.call_method("amax", (activation,))))
    graph.output(x)
    return fx.GraphModule({}, graph), (torch.randn(1024), torch.zeros(()))


CASES: dict[str, Callable[[], Case]] = {
    "ResNet-50 with observers, symbolic_trace": observed_resnet,
    "The same, ReLU not in place": functools.partial(observed_resnet, in_place_relu=False),
    "ResNet-50 with observers, torch.export": functools.partial(observed_resnet, exported=True),
    "GPT-2 step with Adam, make_fx": gpt2_step,
    "The same, output layer not tied": functools.partial(gpt2_step, tie_word_embeddings=False),
    "The same, tied, with a vocabulary of 8,192": functools.partial(gpt2_step, vocab_size=8192),
}


def seeded_peak(module: Callable[..., Any], inputs: tuple[Any, ...], results: list[Any]) -> int:
    torch.manual_seed(0)
    return profiled_peak(lambda: results.append(module(*inputs)))


def state(module: fx.GraphModule) -> list[torch.Tensor]:
    constants = {name: value for name, value in vars(module).items() if isinstance(value, torch.Tensor)}
    return [tensor for _, tensor in sorted((module.state_dict() | constants).items())]


def inductor_peak(module: fx.GraphModule, inputs: tuple[Any, ...]) -> int:
    compiled = torch.compile(module, options={"reorder_for_peak_memory": True})
    compiled(*inputs)
    return profiled_peak(lambda: compiled(*inputs))


def lowest_possible(module: fx.GraphModule, inputs: tuple[Any, ...]) -> int:
    """What the hungriest node needs for its own inputs and outputs, in any order."""
    roots = Roots(module.graph)
    return floor(analyse(module.graph, roots.of(module, roots.bind(*inputs)), strict=True).memories[0])


def peak_row(name: str, *, with_peer: bool) -> list[object]:
    module, inputs = CASES[name]()
    with torch.no_grad():
        original, scheduled = copy.deepcopy(module), memkit.schedule(module, *inputs)
        theirs, ours = [], []
        before, after = seeded_peak(original, inputs, theirs), seeded_peak(scheduled, inputs, ours)
        equal = all(torch.equal(a, b) for a, b in zip(theirs + state(original), ours + state(scheduled), strict=True))
        peer = round(inductor_peak(original, inputs) / MiB) if with_peer else "not run"
        sizes = before, after, scheduled.meta["peak_after"], lowest_possible(module, inputs)
    traced, *others = (round(size / MiB) for size in sizes)
    return [name, traced, peer, *others, f"{before / after:.1f}×", "yes" if equal else "NO"]


def time_row(count: int) -> list[object]:
    module, inputs = observed_chain(count)
    elapsed = seconds(lambda: memkit.schedule(module, *inputs))
    return [f"{count:,}", f"{elapsed:.1f}", round(elapsed / count * 1e6)]


def call_rows() -> list[list[object]]:
    module, _ = observed_resnet()
    image = torch.randn(1, 3, 32, 32)
    with torch.no_grad():
        scheduled = memkit.schedule(module, image)
        times = interleaved_medians({"traced": lambda: module(image), "scheduled": lambda: scheduled(image)}, 21)
    return [[name, f"{median * 1e3:.1f}"] for name, median in times.items()]


def main() -> None:
    torch.manual_seed(0)
    rows = [peak_row(name, with_peer=not index or "--all-peers" in sys.argv) for index, name in enumerate(CASES)]
    header = ["Graph", "Traced", "Inductor", "schedule", "Predicted", "Floor", "Lower by", "Bit-equal"]
    print_table("Peak in MiB", header, rows)
    print_table("Time to schedule", ["Nodes", "Seconds", "µs a node"], list(map(time_row, (1_000, 10_000, 100_000))))
    print_table("One call of the observed ResNet-50, on a 32×32 image", ["Order", "ms"], call_rows())


if __name__ == "__main__":
    main()
