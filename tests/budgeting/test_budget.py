import copy
import gc
import os
import pickle
import weakref

import pytest
import torch
from torch import nn

import torch_memkit as memkit
from tests.budgeting.programs import BUDGET, PROGRAMS, steps
from tests.budgeting.support import check, seen_by
from tests.pool.support import WEIGHT, WIDTH, network, rows, within
from tests.support import MiB, assert_same, assert_same_module, run_python


def many(count=40):
    return [torch.full((WIDTH, WIDTH), float(index)) for index in range(count)]


def are_intact(tensors):
    return all(bool((tensor == index).all()) for index, tensor in enumerate(tensors))


def trained(model):
    steps(model, torch.optim.Adam(model.parameters()), "cpu")
    return model


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_a_program_keeps_to_the_budget_and_to_plain_torchs_bits(program):
    assert check(program).peak_bytes > BUDGET // 2


def test_far_below_its_limit_nothing_moves_and_no_pass_is_recorded(monkeypatch):
    monkeypatch.setattr("torch_memkit.budgeting._models.run_pass", None)
    with memkit.budget("1GiB") as handle:
        trained(network())
    assert (handle.moved_bytes, handle.extra_flops) == (0, 0) and handle.peak_bytes > 64 * WEIGHT


@pytest.mark.parametrize(("width", "recomputes"), [(8, True), (512, False)])
def test_activations_are_recomputed_where_that_is_cheaper_than_moving_them(width, recomputes):
    def gradients():
        torch.manual_seed(0)
        model = nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(width, width), nn.ReLU())))
        for _ in range(3):
            model(torch.randn(MiB // 2 // width, width)).sum().backward()
        assert vars(model).keys() == vars(nn.Sequential()).keys()
        return [weight.grad for weight in model.parameters()]

    with memkit.budget(20 * MiB) as handle:
        actual = gradients()
    assert (handle.extra_flops > 0) == recomputes and handle.peak_bytes <= 20 * MiB
    for ours, theirs in zip(actual, gradients(), strict=True):
        assert_same(ours, theirs)


def test_logits_that_do_not_fit_are_in_pieces_from_the_first_pass():
    def gradient():
        torch.manual_seed(0)
        model, ids = nn.Sequential(nn.Embedding(4096, 64), nn.Linear(64, 4096)), torch.arange(4096)
        nn.functional.cross_entropy(model(ids), ids).backward()
        return model[0].weight.grad

    with memkit.budget(48 * MiB) as handle:  # The logits take 64.
        actual = gradient()
    assert_same(actual, gradient())
    assert handle.peak_bytes <= 48 * MiB


def test_logits_that_an_operator_needs_whole_can_move():
    def gradient():
        torch.manual_seed(0)
        teacher, student = (nn.Sequential(nn.Embedding(4096, 32), nn.Linear(32, 4096)) for _ in range(2))
        with torch.no_grad():
            targets = [teacher(torch.arange(256) + shift).softmax(-1) for shift in range(6)]
        for target in targets:
            nn.functional.kl_div(student(torch.arange(256)).log_softmax(-1), target, reduction="sum").backward()
        return student[0].weight.grad

    with within(15 * MiB), memkit.budget(15 * MiB):  # Each matrix takes 4.
        actual = gradient()
    assert_same(actual, gradient())


def test_a_model_from_before_the_budget_joins_at_its_first_call():
    model = network(32)
    with memkit.budget(BUDGET) as handle:
        trained(model)
    assert_same_module(model, trained(network(32)))
    assert handle.moved_bytes > 3 * 32 * WEIGHT


def test_a_model_that_is_dropped_dies():
    with memkit.budget(BUDGET):
        weight = weakref.ref(trained(network())[0][0].weight)
        gc.collect()
        assert weight() is None


def test_at_its_end_nothing_comes_back_until_it_is_read_and_torch_is_as_it_was():
    before = dict(vars(nn.Module)), torch._C._dispatch_dump_table("aten::sin")
    with within(BUDGET), memkit.budget(BUDGET) as handle:
        tensors = many()
    moved = handle.moved_bytes
    assert (dict(vars(nn.Module)), torch._C._dispatch_dump_table("aten::sin")) == before
    assert are_intact(tensors) and not memkit.is_lazy([tensors, many(1)]) and handle.moved_bytes == moved
    handle.remove()


def test_the_tensors_of_one_budget_join_the_next():
    with within(BUDGET):
        with memkit.budget(BUDGET):
            tensors = many()
        with memkit.budget(BUDGET):
            assert are_intact(tensors)


def test_the_latest_budget_sets_the_limit_until_it_ends():
    with memkit.budget(4 * BUDGET) as outer:
        with memkit.budget(BUDGET) as inner:
            many()
        assert outer.moved_bytes == inner.moved_bytes > 0
        many()
    assert outer.moved_bytes == inner.moved_bytes and inner.peak_bytes <= BUDGET < outer.peak_bytes


@pytest.mark.parametrize(
    "tool",
    [
        lambda model: memkit.fit(model, 8 * WEIGHT),
        lambda model: memkit.fit(model, "1GiB"),
        lambda model: memkit.offload_weights(model, 4 * WEIGHT),
        lambda model: memkit.auto_checkpoint(model, "min"),
    ],
    ids=["fit", "a larger fit", "offload_weights", "auto_checkpoint"],
)
def test_other_tools_work_inside_it_and_count_against_it(tool):
    expected = trained(network(32))
    tool(trained(network(2))).remove()
    with within(2 * BUDGET), memkit.budget(2 * BUDGET):
        tensors, model = many(), network(32)
        model(rows())
        tool(model)
        trained(model)
        assert are_intact(tensors)
    assert_same_module(model, expected)


def test_it_works_inside_a_dry_run_and_around_one():
    with memkit.track(dry_run=True) as record, memkit.budget(64 * MiB, device="cpu"):
        tensors = [torch.ones(MiB) for _ in range(100)]
    assert 32 * MiB < record.peak_bytes <= 64 * MiB
    with memkit.budget(BUDGET):
        tensors = many()
        with memkit.track(dry_run=True) as record:
            torch.ones(1 << 30)
        assert record.peak_bytes == 4 << 30 and are_intact(tensors)


class Tagged(torch.Tensor):
    pass


def test_sparse_tensors_subclasses_and_arrays_work_as_before():
    def program(_):
        dense = torch.randn(WIDTH, WIDTH).relu()
        sparse, tagged, array = dense.to_sparse(), dense.clone().as_subclass(Tagged), (shared := dense.clone()).numpy()
        tensors = many()
        array += 1
        assert type(tagged + 1) is Tagged and are_intact(tensors)
        yield from (torch.sparse.mm(sparse, dense), (tagged * 2).as_subclass(torch.Tensor), shared)

    with memkit.budget(BUDGET) as handle:
        actual = seen_by(program, "cpu")
    assert actual == seen_by(program, "cpu")
    assert "whose addresses other code had" in str(handle) and "of sparse" in str(handle)


@pytest.mark.parametrize("order", [1, -1])
def test_deep_copies_of_aliases_are_aliases(order):
    def copies():
        base = torch.zeros(WIDTH, WIDTH, dtype=torch.complex64)
        base.note, base.grad = "kept", torch.ones_like(base)
        first, row, conjugate = copy.deepcopy([base, base[1], base.conj()][::order])[::order]
        many()
        first += 1j
        assert first.note == "kept" and row[0] == 1j and not row._is_view()
        return base, first, first.grad, row, conjugate

    with memkit.budget(BUDGET):
        actual = copies()
    assert all(map(torch.equal, actual, copies()))


def test_a_tensor_from_before_it_can_take_the_data_of_one_inside():
    weight = torch.zeros(1)
    with within(BUDGET), memkit.budget(BUDGET):
        weight.data = torch.ones(WIDTH, WIDTH)
        weight += 1
        assert are_intact(many()) and (weight == 2).all()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("loader", [torch.utils.data.DataLoader, memkit.DataLoader])
def test_workers_read_tensors_that_are_away(loader):
    with memkit.budget(BUDGET):
        assert are_intact(torch.cat([batch[:, 0] for batch in loader(many(), 2, num_workers=2)]))


def test_a_module_that_is_pickled_inside_it_is_plain():
    with memkit.budget(BUDGET):
        saved = pickle.dumps(trained(network(2)))
    assert b"memkit" not in saved
    assert_same_module(pickle.loads(saved), trained(network(2)))


@pytest.mark.slow
def test_compiled_code_has_its_own_bits_and_compiles_once():
    def gradient():
        torch.compiler.reset()
        graphs, model = [], network(2)
        compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        for _ in range(3):
            compiled(rows()).sum().backward(), many()
        assert len(graphs) == 1
        return model[0][0].weight.grad

    with memkit.budget(BUDGET):
        actual = gradient()
    assert_same(actual, gradient())


def test_memory_that_cannot_move_goes_over_with_one_warning():
    with memkit.budget(BUDGET) as handle, pytest.warns(UserWarning, match="goes over the budget") as caught:
        arrays = [torch.ones(WIDTH // 2, WIDTH).to_sparse_csr() for _ in range(16)]
    assert len(caught.list) <= 2 and "OVER" in str(handle) and arrays[0].to_dense().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "lots"}, "cannot read 'lots' as a size"),
        ({"size": "min"}, "cannot read 'min' as a size"),
        ({"size": 0}, "no room"),
        ({"device": "meta"}, "not for meta"),
        ({"device": 99}, "not for cuda:99"),
        ({"spill_dir": os.devnull}, "must be a folder"),
        ({"spill_dir": "/proc/self"}, "cannot write in the spill_dir"),
    ],
)
def test_bad_arguments_are_refused_and_change_nothing(options, message):
    with pytest.raises((ValueError, OSError), match=message):
        memkit.budget(**options)
    assert not memkit.is_lazy(many(1))


def test_a_full_disk_is_a_clear_error_and_the_program_can_still_save():
    run_python("""
        import io, pytest, resource
        memkit.budget("1MiB")
        tensors = [torch.full((1 << 14,), float(index)) for index in range(40)]
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
        with pytest.raises(RuntimeError, match="cannot write a temporary file"):
            while True:
                tensors.append(torch.full((1 << 14,), float(len(tensors))))
        torch.save(tensors, file := io.BytesIO())
        plain = [torch.frombuffer(bytearray(__import__("struct").pack("f", i) * (1 << 14)), dtype=torch.float32)
                 for i in range(len(tensors))]
        torch.save(plain, expected := io.BytesIO())
        assert file.getvalue() == expected.getvalue()
    """)


@pytest.mark.real_memory
def test_the_process_keeps_to_it():
    run_python("""
        from benchmarks.measure import MiB, PeakMemory
        with memkit.budget("64MiB"), PeakMemory() as peak:
            tensors = [torch.full((MiB,), float(index)) for index in range(200)]
            assert sum(tensors)[0] == sum(range(200))
        assert peak.bytes < 96 * MiB, peak.bytes / MiB
    """)


@pytest.mark.real_memory
def test_resuming_from_a_mapped_file_into_mapped_weights_keeps_to_it(tmp_path):
    run_python(f"""
        from benchmarks.measure import MiB, PeakMemory
        def build():
            return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(40)))
        paths, models = [{str(tmp_path)!r} + "/" + name for name in "ab"], [build(), build()]
        for model, path in zip(models, paths):
            torch.save(model.state_dict(), path)
        with memkit.budget("32MiB"), PeakMemory() as peak:
            with torch.device("meta"):
                model = build()
            model.load_state_dict(torch.load(paths[0], mmap=True), assign=True)
            model.load_state_dict(torch.load(paths[1], mmap=True))
            assert all(map(torch.equal, model.parameters(), models[1].parameters()))
        assert peak.bytes < 96 * MiB, peak.bytes / MiB  # Each file has 160.
    """)
