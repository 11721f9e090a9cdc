"""Reading a recorded pass into a graph."""

import bisect
import functools
import statistics
from collections.abc import Sequence

import torch

from torch_memkit._compat import cublas
from torch_memkit._lifetimes import Step
from torch_memkit._native import _C
from torch_memkit._native.records import RecordedOp
from torch_memkit.step import _costs
from torch_memkit.step._graph import Buffer, Graph, Node, Op

# Swapping a generator's state takes two small tensors.
_GENERATOR_STATE = 2 * 5056


class Recording:
    def __init__(self, native: "_C.Pass", device: torch.device, has_pool: bool) -> None:
        """With a pool, which can move whatever the program holds, autocast's cached casts are left to that."""
        self.native, self.device = native, device
        self.ops, self.values, self.buffers, self.slots = (
            native.ops(),
            native.values(),
            native.buffers(),
            native.slots(),
        )
        # Logits that are held whole go with their gradient, long before the pass ends.
        self.unexplained = max(native.unexplained() - sum(op.pieces_held for op in self.ops), 0)
        each = cublas.bytes_of_each_product(device)
        self.product_workspace = each if any(op.workspace >= each for op in self.ops) else 0
        self._rows_of_products: list[int] = []
        self._prices = _costs.prices_on(device)
        self._node_numbers = [op.node for op in self.ops]
        self.left_to_pool = frozenset(self._unreleased()) - self.outputs() if has_pool else frozenset()
        for position, op in enumerate(self.ops):
            for value in (*op.results, *op.reads):
                if value >= 0 and (index := self.values[value].buffer) in self.left_to_pool:
                    self.buffers[index] = self.buffers[index]._replace(released=position + 1)

    def position_of(self, sequence_number: int) -> int:
        """The first operator that ran after that autograd node was made."""
        return min(bisect.bisect_left(self._node_numbers, sequence_number), len(self.ops) - 1)

    def outputs(self) -> frozenset[int]:
        """The buffers that outlived the forward pass, but for the casts of weights that autocast caches."""

        def is_cached_cast(op: RecordedOp) -> bool:
            sources = [self.buffers[self.values[value].buffer] for value in op.reads]
            return op.name == "aten::_to_copy" and all(source.born < 0 and source.differentiable for source in sources)

        return frozenset(
            index for index in self._unreleased() if not is_cached_cast(self.ops[self.buffers[index].born])
        )

    def tokens(self) -> int:
        """The number of rows that most of its matrix products have, or else 1. It is known once there is a graph."""
        return statistics.mode(self._rows_of_products or [1])

    def largest_emptied_group(self) -> int:
        """The most bytes of weights that were freed at once."""
        groups: list[set[int]] = [set()]
        for op in self.ops:
            groups += [set()] if op.after_emptying else []
            groups[-1].update(self.values[value].buffer for value in op.reads)
        return max(sum(self.buffers[b].nbytes for b in group if self.buffers[b].emptied) for group in groups)

    def graph(self, steps: Sequence[tuple[int, Sequence[int]]], link: _costs.Link | None) -> Graph:
        """`steps` has the sequence number and the slots of each autograd node, in the order in which they run.

        With a `link`, values may be offloaded.
        """
        count = len(self.ops)
        buffers = [
            Buffer(b.nbytes, min(b.born, count - 1), count if b.released < 0 else min(b.released, count))
            if b.born >= 0
            else Buffer(0, 0, 1)
            for b in self.buffers
        ]
        buffer_of = [value.buffer for value in self.values]
        producer = {index: value.producer for index, value in enumerate(self.values) if value.producer >= 0}
        producer = {value: op for value, op in producer.items() if self.buffers[buffer_of[value]].born >= 0}
        final = {value for value in producer if self.buffers[buffer_of[value]].value == value}
        ops = {position: self._op(position, producer, buffers) for position in sorted(set(producer.values()))}

        uses: list[list[int]] = [[] for _ in range(count)]
        for index, buffer in enumerate(buffers):
            uses[buffer.born].append(index)
            uses[max(buffer.released - 1, buffer.born)].append(index)
        forward = [Step(tuple(used), op.workspace + op.unexplained) for used, op in zip(uses, self.ops, strict=True)]
        permanent = {v.buffer for i, v in enumerate(self.values) if v.source and i not in producer}
        barriers = [position for position, op in enumerate(self.ops) if op.after_emptying]
        if any(buffer.emptied for buffer in self.buffers):
            barriers.append(count)
        permanent -= {index for index, buffer in enumerate(self.buffers) if buffer.emptied}

        offloaded: dict[int, int] = {}
        fetcher = {}
        buffers.append(Buffer(0, 0, 1))  # Pinned memory, which is outside the budget.
        movable = sorted(value for value in final if link and self.buffers[buffer_of[value]].released >= 0)
        sizes = {value: buffers[buffer_of[value]].size for value in movable}
        costs = {value: ops[producer[value]].cost for value in movable}
        hidden = _costs.hidden_copies(self.device, link, sizes, costs, ops.values()) if link else set()
        for value in movable:
            assert link is not None
            twin, store, fetch = len(buffer_of), count + 2 * len(offloaded), count + 2 * len(offloaded) + 1
            cost = _costs.copy_cost(link, sizes[value], hidden=value in hidden)
            ops[store] = Op("offload", producer[value] + 0.25, (value,), (twin,), {}, 0, 0, cost, "offload")
            ops[fetch] = Op("fetch", producer[value] + 0.5, (twin,), (value,), {}, 0, 0, cost, "fetch")
            buffer_of.append(len(buffers) - 1)
            offloaded[value], fetcher[twin], producer[twin] = twin, fetch, store
            final.add(twin)
        nodes = self._nodes(steps, producer)
        return Graph(
            buffers, buffer_of, producer, final, ops, forward, nodes, permanent, barriers, offloaded, fetcher, hidden
        )

    def _unreleased(self) -> list[int]:
        return [index for index, buffer in enumerate(self.buffers) if buffer.born >= 0 and buffer.released < 0]

    def _op(self, position: int, producer: dict[int, int], buffers: list[Buffer]) -> Op:
        op = self.ops[position]

        def size(value: int) -> int:
            return self.buffers[self.values[value].buffer].nbytes

        reads = tuple(dict.fromkeys(value for value in op.reads if value in producer))
        overwrites = {
            new: old for old, new in zip(op.reads, op.leaves, strict=True) if new in producer and old in producer
        }
        fresh = [value for value in op.results if value >= 0]
        makes = (*overwrites, *(value for value in fresh if value in producer))
        # Results that are fixed are made again too, and dropped. So are the copies of the state that it writes.
        discarded = [v for v in fresh if v not in producer] + [
            old for old, new in zip(op.reads, op.leaves, strict=True) if new >= 0 and old not in producer
        ]
        workspace = op.workspace + sum(map(size, discarded)) + op.random * _GENERATOR_STATE
        elements = max(op.elements_made, op.elements_read // max(len(op.reads), 1))
        describe = functools.cache(functools.partial(self.native.call, position))
        flops = _costs.count_flops(op.name, elements, describe)
        if op.name in ("aten::mm", "aten::addmm"):
            self._rows_of_products.append(describe().results[0].shape[0])
        draws = op.random * elements * (8 if op.name == "memkit::draw_bits" else 1)
        cost = _costs.cost(self._prices, flops, sum(map(size, (*reads, *makes))), draws)
        return Op(op.name.partition("::")[2], position, reads, makes, overwrites, workspace, flops, cost)

    def _nodes(self, steps: Sequence[tuple[int, Sequence[int]]], producer: dict[int, int]) -> list[Node]:
        nodes, position = [], 0
        for number, slots in reversed(steps):
            saved = dict.fromkeys(self.slots[slot].buffer for slot in slots)
            needs = tuple(self.buffers[buffer].value for buffer in saved if self.buffers[buffer].value in producer)
            fixed = tuple(buffer for buffer in saved if self.buffers[buffer].value not in producer)
            # A custom Function's node is older than the operators inside it.
            position = max(position, self.position_of(number), *(producer[value] for value in needs))
            nodes.append(Node(position, needs, fixed, tuple(slots)))
        return [Node(len(self.ops) - 1, fixed=tuple(self._unreleased())), *reversed(nodes)]
