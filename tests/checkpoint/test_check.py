"""The plan checker, shown sound plans and spoilt ones."""

import dataclasses

import pytest
from torch import nn

import torch_memkit as memkit
from tests.checkpoint.support import BATCH, blocks, fresh
from tests.support import MiB
from torch_memkit.planning._check import check, peak


def planned(budget):
    model = fresh(lambda: blocks(lambda: nn.Sequential(nn.Dropout(), nn.ReLU(inplace=True))))
    state = memkit.auto_checkpoint(model, budget, BATCH)._driver.latest
    return state.workload.planner(state.conditions).problem, state.planned.plan


@pytest.mark.parametrize("budget", [2 * MiB, 3 * MiB, 5 * MiB, 20 * MiB])
def test_its_peak_is_the_simulators_and_one_byte_less_is_refused(budget):
    problem, plan = planned(budget)
    assert peak(problem, plan.schedule, plan.kept) == plan.peak
    check(problem, plan.schedule, plan.kept, plan.peak)
    with pytest.raises(AssertionError, match=f"takes {plan.peak} bytes, over its budget"):
        check(problem, plan.schedule, plan.kept, plan.peak - 1)


def test_each_kind_of_bad_plan_is_refused():
    problem, plan = planned(2 * MiB)
    graph, schedule, kept = problem.graph, plan.schedule, plan.kept
    op = next(entry for entry in schedule if entry >= 0)
    place = schedule.index(op)
    without_op = schedule[:place] + schedule[place + 1 :]
    overwritten = min(graph.producer.keys() - graph.final)
    resharded = dataclasses.replace(problem, graph=dataclasses.replace(graph, barriers=[graph.ops[op].position + 1]))
    bad = [
        (problem, without_op, kept, "which is not there"),
        (problem, schedule, kept - {min(kept)}, "which is not there"),
        (problem, schedule, kept | {overwritten}, "which is overwritten"),
        (problem, schedule[:-1], kept, "each node once"),
        (problem, [op, *without_op], kept, "where autograd asks for nothing"),
        (resharded, schedule, kept, "while its weights are freed"),
    ]
    for *spoilt, message in bad:
        with pytest.raises(AssertionError, match=message):
            check(*spoilt, None)
