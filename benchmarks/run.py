"""Unchanged programs under `torch-memkit run`, beside plain torch and a plain pager: python -m benchmarks.run

With --libraries it runs the compiled, distributed and quantized jobs.
With --card it runs each job on an emulated GPU that is too small for it. With --fill it runs the jobs
that need no download on the GPU, with batches that fill it.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.measure import IMAGES, print_table

JOBS = Path(__file__).parent / "jobs"
# In MiB. Each leaves room for the job's largest operator, with its logits in pieces.
BUDGETS = {
    "sft": 400,
    "dpo": 384,
    "distill": 400,
    "contrastive": 256,
    "gan": 176,
    "average": 192,
    "style": 160,
    "generate": 192,
    "long_context": 512,
}
# Compiled, distributed and quantized. Each has its arguments.
LIBRARY_BUDGETS = {
    "compiled": 256,
    "compiled layers": 256,
    "distributed ddp": 128,
    "distributed fsdp": 128,
    "quantized": 128,
}
AMPLE = 16 << 10
# On a GPU, TRL needs Triton, and the emulator is too slow for the longest context.
NOT_EMULATED = {"sft", "dpo", "long_context"}
NEED_DOWNLOADS = {"sft", "dpo", "contrastive"}
FILLED_SHARE = 0.85
MINI_BATCH = 4


def figures_of(*arguments: object, **environment: str) -> Any:
    """What the job reports, or None if it has run out of memory."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if result.returncode != 0 and "OutOfMemoryError" in result.stderr:
        return None
    if result.returncode != 0:
        raise RuntimeError(f"{command} failed:\n{result.stderr[-4000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def within(budget: int) -> tuple[str, ...]:
    return "-m", "torch_memkit", "run", f"--budget={budget}MiB"


def allowed_growth(budget: int) -> float:
    """The 128 MiB are for Python and for the kernels' code."""
    return 1.1 * budget + 128


def holds(figures: Any, plain: Any, budget: int) -> bool:
    return bool(figures["digest"] == plain["digest"] and figures["growth_mib"] <= allowed_growth(budget))


def draw(levels: dict[str, tuple[Any, Any]]) -> None:
    """For each job, the growth of its resident size over time, plain and within its budget."""
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(3, 3, figsize=(10, 5.6), layout="constrained")
    for axis, (name, (plain, ours)) in zip(axes.flat, levels.items(), strict=True):
        for samples, label, colour in ((plain, "python", "#999999"), (ours, "torch-memkit run", "#1f6fb2")):
            axis.fill_between(*zip(*samples, strict=True), color=colour, alpha=0.8, linewidth=0, label=label)
        axis.set_title(f"{name}, budget {BUDGETS[name]} MiB", fontsize=10)
        axis.set(xlim=0, ylim=0)
        axis.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Seconds on two CPU cores", fontsize=10)
    figure.supylabel("Growth of the process, MiB", fontsize=10)
    figure.legend(*axes.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(IMAGES / "run.png", dpi=90)


def on_the_cpu(names: list[str]) -> None:
    rows, ratios, levels = [], [], {}
    for name in names:
        job, budget = JOBS / f"{name}.py", BUDGETS[name]
        ways = (), within(budget), within(AMPLE)
        plain, tight, ample = (figures_of(*way, job, JOB_LEVELS="1") for way in ways)
        levels[name] = plain["levels"], tight["levels"]
        pager = figures_of(JOBS / "_pager.py", budget, job, MALLOC_MMAP_THRESHOLD_="65536")
        ratios.append([each["seconds"] / plain["seconds"] for each in (tight, ample, pager)])
        verdict = "yes" if holds(tight, plain, budget) and ample["digest"] == plain["digest"] else "NO"
        sizes = plain["growth_mib"], budget, tight["growth_mib"]
        rows.append((f"`{name}`", *sizes, verdict, plain["seconds"], *(f"{ratio:.2f}×" for ratio in ratios[-1])))
        print(rows[-1], file=sys.stderr)
    if levels.keys() == BUDGETS.keys():
        draw(levels)
    means = [f"{statistics.geometric_mean(column):.2f}×" for column in zip(*ratios, strict=True)]
    header = ["Job", "Plain MiB", "Budget", "Growth MiB", "Holds", "Plain seconds", "Time", "In 16 GiB"]
    print_table("On the CPU", [*header, "The pager"], [*rows, ("Geometric mean", *[""] * 5, *means)])


def with_other_libraries() -> None:
    """A first run fills Inductor's cache. Of two ranks, the figures are the first one's."""
    rows, ratios = [], []
    for job, budget in LIBRARY_BUDGETS.items():
        name, *arguments = job.split()
        ranks = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2") if name == "distributed" else ()
        command = *ranks, JOBS / f"{name}.py", *arguments
        if name == "compiled":
            figures_of(*command)
        plain, ours = figures_of(*command), figures_of(*within(budget), *command)
        ratios.append(ours["seconds"] / plain["seconds"])
        sizes, verdict = (
            (plain["growth_mib"], budget, ours["growth_mib"]),
            "yes" if holds(ours, plain, budget) else "NO",
        )
        rows.append((f"`{job}`", *sizes, verdict, plain["seconds"], f"{ratios[-1]:.2f}×"))
        print(rows[-1], file=sys.stderr)
    header = "Job", "Plain MiB", "Budget", "Growth MiB", "Holds", "Plain seconds", "Time"
    mean = "Geometric mean", *[""] * 5, f"{statistics.geometric_mean(ratios):.2f}×"
    print_table("On the CPU", header, [*rows, mean])


def beside_the_cached_loss() -> None:
    theirs = figures_of(JOBS / "contrastive_cached.py", MINI_BATCH)
    budget = int(theirs["growth_mib"] * 0.85)
    ours = figures_of(*within(budget), JOBS / "contrastive.py")
    ways = {f"sentence-transformers' cached loss, {MINI_BATCH} at a time": theirs, f"`run` in {budget} MiB": ours}
    rows = [(way, f["growth_mib"], f["seconds"], f"{f['seconds'] / theirs['seconds']:.2f}×") for way, f in ways.items()]
    print_table("`contrastive`, at the peak of its peer", ("Way", "Growth MiB", "Seconds", "Time"), rows)


def on_a_small_card(names: list[str]) -> None:
    rows, emulator = [], ("-m", "tests.cuda_emulator")
    for name in (name for name in names if name not in NOT_EMULATED):
        job, card = JOBS / f"{name}.py", BUDGETS[name] * 5 // 4 + 96
        plain = figures_of(*emulator, job, CUDA_EMULATOR_UNCHECKED="1")
        small = {"CUDA_EMULATOR_UNCHECKED": "1", "CUDA_EMULATOR_DEVICE_MB": str(card)}
        theirs, ours = (figures_of(*emulator, *way, job, **small) for way in ((), ("-m", "torch_memkit", "run")))
        outcome = ours and (ours["reserved_mib"], "yes" if ours["digest"] == plain["digest"] else "NO")
        rows.append((f"`{name}`", card, "fits" if theirs else "out of memory", *(outcome or ("out of memory", ""))))
        print(rows[-1], file=sys.stderr)
    print_table("With no budget, on an emulated GPU", ("Job", "Card MiB", "Plain", "Reserved MiB", "Bit-equal"), rows)


def filling_the_card(names: list[str]) -> list[tuple[object, ...]]:
    """Each job's budget grows with its batch."""
    asking = "import json, torch; print(json.dumps(torch.cuda.mem_get_info()[0] >> 20))"
    rows: list[tuple[object, ...]] = []
    free = figures_of("-c", asking)
    for name in (name for name in names if name not in NEED_DOWNLOADS):
        job = JOBS / f"{name}.py"
        plain = figures_of(job, JOB_SCALE="1")
        scale = max(int(FILLED_SHARE * free / plain["reserved_mib"]), 1)
        plain = figures_of(job, JOB_SCALE=str(scale)) if scale > 1 else plain
        budget = BUDGETS[name] * scale
        ours = figures_of(*within(budget), job, JOB_SCALE=str(scale))
        sizes = [figures["reserved_mib"] if figures else "out of memory" for figures in (plain, ours)]
        verdict = ("", "")
        if plain and ours:
            verdict = f"{ours['seconds'] / plain['seconds']:.2f}×", "yes" if ours["digest"] == plain["digest"] else "NO"
        rows.append((f"`{name}`", scale, sizes[0], budget, sizes[1], *verdict))
        print(rows[-1], file=sys.stderr)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="JOB", default=list(BUDGETS))
    parser.add_argument("--card", action="store_true")
    parser.add_argument("--fill", action="store_true")
    parser.add_argument("--libraries", action="store_true")
    options = parser.parse_args()
    if options.libraries:
        return with_other_libraries()
    names = options.names
    if options.fill:
        header = "Job", "Batch", "Plain MiB", "Budget", "Reserved MiB", "Time", "Bit-equal"
        return print_table("With batches that fill the GPU", header, filling_the_card(names))
    if options.card:
        return on_a_small_card(names)
    on_the_cpu(names)
    if "contrastive" in names:
        beside_the_cached_loss()


if __name__ == "__main__":
    main()
