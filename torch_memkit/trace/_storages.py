"""Which recorded tensors share a storage.

A storage id is an address, and a trace records neither sizes nor frees. So a result at an address that is not among the
call's arguments starts a new storage, and a storage is as large as its furthest view. Calls inside others count too,
because they make the tensors that autograd saves.
"""

from typing import Literal

from torch_memkit.trace._nodes import Node
from torch_memkit.trace._values import Storage, View, views_in


class Storages:
    def __init__(self) -> None:
        self.all: list[Storage] = []
        self.last_returned: dict[Storage, int] = {}  # A rank in time, to put a call's saved storages in order.
        self._at: dict[tuple[int, str], Storage] = {}
        self._returned_as: dict[Storage, int] = {}
        self._arguments: dict[int, set[tuple[int, str]]] = {}
        self._time = 0

    def is_known(self, view: View) -> bool:
        """Whether an earlier call returned this very tensor."""
        storage = self._at.get(view.address)
        return storage is not None and self._returned_as.get(storage) == view.tensor_id and view.dtype in storage.dtypes

    def read(self, view: View, call: Node) -> None:
        """Give an argument its storage."""
        if not view.numel and not view.is_sparse:
            return
        storage = self._at.get(view.address)
        if storage is None or not self._could_hold(storage, view, call):
            storage = self._start(view, "input", call, call)
        self._join(view, storage)

    def returned(self, node: Node) -> None:
        """Give the results of an aten call, outermost or not, their storages."""
        call = node.call
        assert call is not None
        if call.id not in self._arguments:
            self._arguments[call.id] = _addresses(call)
        outer = self._arguments.pop(call.id) if node is call else self._arguments[call.id]
        own = outer if node is call else _addresses(node)
        for view in views_in(node.outputs):
            if not view.numel and not view.is_sparse:
                continue
            storage = self._at.get(view.address)
            if view.address in own or view.address in outer:
                if node is call and storage is not None:
                    self._join(view, storage)
                continue
            # Ids grow with time, so a maker with an id from this node's up is this node or one inside it.
            if storage is None or storage.call != call.id or (storage.maker < node.id and node is not call):
                storage = self._start(view, "saved", node, call)
            self._join(view, storage)
            self._time += 1
            self.last_returned[storage] = self._time
            if node is call:
                storage.origin = "result"
                self._returned_as[storage] = view.tensor_id

    @staticmethod
    def _could_hold(storage: Storage, view: View, call: Node) -> bool:
        """Python numbers, NumPy arrays and other processes' batches turn up at the address of something long dead."""
        if storage.origin == "input":
            return view.dtype in storage.dtypes or view.offset > 0
        if call.name == "aten::lift_fresh" and storage.origin == "saved":
            return False
        return view.dtype in storage.dtypes and view.end <= storage.size

    def _start(self, view: View, origin: Literal["input", "saved"], node: Node, call: Node) -> Storage:
        if view.address in self._at:
            self._at[view.address].replaced_in = call.id
        storage = self._at[view.address] = Storage(len(self.all), view.address[1], [view.dtype], origin)
        if origin != "input":
            storage.maker, storage.call = node.id, call.id
        self.all.append(storage)
        return storage

    @staticmethod
    def _join(view: View, storage: Storage) -> None:
        view.storage, storage.size = storage, max(storage.size, view.end)
        if view.dtype not in storage.dtypes:
            storage.dtypes.append(view.dtype)


def _addresses(node: Node) -> set[tuple[int, str]]:
    return {view.address for view in views_in(node.inputs) if view.numel or view.is_sparse}
