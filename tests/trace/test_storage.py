import json

import pytest
import torch

import torch_memkit as memkit
from tests.support import MiB
from tests.trace.traces import Tensor, Watch, document, write

N = MiB // 4


def chain(length):
    """Each call reads the last result and a weight of its own. All are 1 MiB."""
    return [("mul.Tensor", [Tensor(10 + i, N), Tensor(50 + i, N)], [Tensor(11 + i, N)]) for i in range(length)]


@pytest.mark.parametrize(
    ("lazy", "recycle", "mebibytes"), [(False, False, 9), (True, False, 9), (False, True, 6), (True, True, 3)]
)
def test_each_flag_gives_the_peak_that_was_worked_out_by_hand(lazy, recycle, mebibytes, tmp_path):
    report = memkit.replay(write(tmp_path, *chain(4)), lazy=lazy, recycle=recycle, iterations=3)
    assert (report.peak_bytes, report.replayed) == (mebibytes * MiB, 12)
    assert len(report.iteration_seconds) == len(report.allocation_seconds) == 3


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(("recycle", "allocations"), [(False, 3), (True, 6)])
def test_inputs_are_allocated_once_or_once_an_iteration(lazy, recycle, allocations, tmp_path):
    with Watch("empty", "mul") as watch:
        report = memkit.replay(write(tmp_path, *chain(2)), lazy=lazy, recycle=recycle, iterations=2)
    order = "".join("e" if isinstance(call[0], list) else "m" for call in watch.calls)
    assert order.count("e") == allocations
    assert order.startswith("eemem" if lazy else "eeemm")
    assert (report.allocation_seconds[1] > 0) == recycle


def test_many_views_of_one_buffer_are_one_allocation(tmp_path):
    views = [Tensor(1, 64, 32, offset=4096 * i, strides=[1, 128]) for i in range(64)]
    with Watch("relu_") as watch:
        report = memkit.replay(write(tmp_path, *[("relu_", [view], [view]) for view in views]), lazy=True, recycle=True)
    seen = [call[0] for call in watch.calls]
    assert len({tensor.untyped_storage().data_ptr() for tensor in seen}) == 1
    assert [(tensor.storage_offset(), tensor.stride()) for tensor in seen] == [(4096 * i, (1, 128)) for i in range(64)]
    assert report.peak_bytes == 4 * (63 * 4096 + 63 + 31 * 128 + 1)


def test_one_storage_id_on_two_devices_is_two_storages(tmp_path):
    first, second = Tensor(1, N, device="cuda:0"), Tensor(1, N, device="cuda:1")
    path = write(tmp_path, ("copy_", [first, second, False], [first]))
    assert memkit.replay(path, device="cpu").peak_bytes == 2 * MiB


def test_a_move_between_devices_stays_a_copy(tmp_path):
    call = ("to.device", [Tensor(1, 4), "cuda:0", 6, False, False, None], [Tensor(2, 4, device="cuda:0")])
    with Watch("_to_copy") as watch:
        memkit.replay(write(tmp_path, call), device="cpu")
    assert len(watch.calls) == 1


@pytest.mark.parametrize("recycle", [False, True])
def test_a_reused_id_is_a_new_storage_of_its_own_size(recycle, tmp_path):
    def ones(storage, count):
        return "ones", [[count], None, None, "cpu", False], [Tensor(storage, count)]

    path = write(tmp_path, ones(1, 4 * N), ones(1, N), ones(2, 2 * N), ("neg_", [Tensor(1, N)], [Tensor(1, N)]))
    assert memkit.replay(path, recycle=recycle).peak_bytes == 4 * MiB


def test_an_unrecorded_tensor_at_a_dead_address_does_not_read_its_bytes(tmp_path):
    indices = Tensor(2, 8, dtype=torch.int64)
    calls = ("neg", [Tensor(1, 64)], [Tensor(2, 64)]), ("neg", [indices], [Tensor(3, 8, dtype=torch.int64)])
    with Watch("neg") as watch:
        memkit.replay(write(tmp_path, *calls))
    assert watch.calls[1][0].tolist() == [1] * 8


def test_unrecorded_indices_are_spread_over_the_table_and_in_range(tmp_path):
    ids, shifted = Tensor(1, 500, dtype=torch.int64), Tensor(2, 500, dtype=torch.int64)
    calls = [
        ("embedding", [Tensor(3, 7, 4), ids, -1, False, False], [Tensor(4, 500, 4)]),
        ("add.Scalar", [ids, 1000, 1], [shifted]),
        ("embedding", [Tensor(5, 3, 4), shifted, -1, False, False], [Tensor(6, 500, 4)]),
    ]
    with Watch("embedding") as watch:
        assert memkit.replay(write(tmp_path, *calls)).skipped == {}
    assert [set(call[1].tolist()) for call in watch.calls] == [set(range(7)), {2}]


def test_a_computed_divisor_is_never_zero(tmp_path):
    left, right = Tensor(1, 8, dtype=torch.int64), Tensor(2, 8, dtype=torch.int64)
    calls = ("zero_", [right], [right]), ("floor_divide", [left, right], [Tensor(3, 8, dtype=torch.int64)])
    assert memkit.replay(write(tmp_path, *calls)).replayed == 2


def test_an_old_file_gets_its_strides_from_its_view_operators(tmp_path):
    weight, wide = Tensor(1, 1, 8), Tensor(1, 8, N, strides=[1, 0])
    calls = [
        ("t", [weight], [Tensor(1, 8, 1)]),
        ("expand", [Tensor(1, 8, 1), [8, N], False], [wide]),
        ("sum", [wide, None], [Tensor(2)]),
    ]
    old = document(*calls)
    for node in old["nodes"]:
        node |= {"parent": node.pop("ctrl_deps"), "op_schema": node.pop("attrs")[0]["value"]}
        for side in ("input", "output"):
            columns = node[f"{side}s"]
            values = [v[:5] if "Tensor" in t else v for v, t in zip(columns["values"], columns["types"], strict=True)]
            node |= {f"{side}s": values, f"{side}_shapes": columns["shapes"], f"{side}_types": columns["types"]}
    (tmp_path / "old.json").write_text(json.dumps({**old, "schema": "1.0.1"}))
    with Watch("sum") as watch:
        report = memkit.replay(tmp_path / "old.json")
    assert watch.calls[0][0].stride() == (1, 0)
    assert report.replayed == 3 and report.peak_bytes < 1024
