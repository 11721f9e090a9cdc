"""Unchanged programs in less memory than their largest operator needs: python -m benchmarks.overflow"""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import print_table
from benchmarks.run import JOBS, allowed_growth, figures_of, holds, within

# In MiB.
BUDGETS = {
    "sft": 112,
    "dpo": 112,
    "distill": 112,
    "contrastive": 96,
    "gan": 64,
    "average": 64,
    "style": 64,
    "generate": 64,
    "long_context": 96,
    "diffusion": 64,
}
DECODING_BUDGET, CONTEXT_BUDGET = 256, 512
# Attention's time grows with the square of the length.
LENGTHS = [1024 << doublings for doublings in range(6)]


def jobs() -> None:
    """A first run makes the proofs that the timed one finds on disk."""
    rows, ratios = [], []
    for name, budget in BUDGETS.items():
        job = JOBS / f"{name}.py"
        command = *within(budget), job
        first = figures_of(*command)
        plain, ours = figures_of(job), figures_of(*command)
        ratios.append(ours["seconds"] / plain["seconds"])
        sizes = plain["growth_mib"], budget, first["private_mib"], ours["growth_mib"]
        verdict = "yes" if holds(ours, plain, budget) else "NO"
        rows.append((f"`{name}`", *sizes, verdict, plain["seconds"], f"{ratios[-1]:.2f}×"))
        print(rows[-1], file=sys.stderr)
    header = "Job", "Plain MiB", "Budget", "First run's private MiB", "Growth MiB", "Holds", "Plain seconds", "Time"
    mean = "Geometric mean", *[""] * 6, f"{statistics.geometric_mean(ratios):.2f}×"
    print_table("On the CPU, in less than the largest operator needs", header, [*rows, mean])


def decoding() -> None:
    def decode(*command: object) -> tuple[Any, torch.Tensor]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "picture.pt")
            figures = figures_of(*command, JOB_PICTURE=str(path))
            return figures, torch.load(path, weights_only=True).add(1).mul(127.5).round().clamp(0, 255)

    job = JOBS / "decode.py", 1024
    figures_of(*within(DECODING_BUDGET), *job)  # It makes the proofs.
    ways = {
        "plain": decode(*job),
        "diffusers' tiling": decode(*job, "tiling"),
        f"`run` in {DECODING_BUDGET} MiB": decode(*within(DECODING_BUDGET), *job),
    }
    (plain, expected), rows = ways["plain"], []
    for way, (figures, picture) in ways.items():
        error = (picture - expected).abs().amax(1)
        time = figures["seconds"], f"{figures['seconds'] / plain['seconds']:.2f}×"
        changes = f"{error.gt(0).float().mean():.0%}", int(error.max())
        rows.append(
            (way, figures["growth_mib"], *time, "yes" if figures["digest"] == plain["digest"] else "no", *changes)
        )
    header = "Way", "Growth MiB", "Seconds", "Time", "Bit-equal", "Pixels changed", "Largest change, of 255"
    print_table("Stable Diffusion's decoder at 1,024 pixels", header, rows)


def longest_context() -> None:
    job, most, rows = JOBS / "long_context.py", allowed_growth(CONTEXT_BUDGET), []
    ways = {
        "plain": ((), (), LENGTHS),
        "transformers' checkpointing": ((), ("checkpointing",), LENGTHS),
        "that, with TRL's chunked head": ((), ("checkpointing", "chunked"), LENGTHS),
        "`run`": (within(CONTEXT_BUDGET), (), LENGTHS[-1:]),
    }
    for way, (command, options, lengths) in ways.items():
        longest: tuple[object, ...] = "none", "", ""
        for length in lengths:
            figures = figures_of(*command, job, length, *options)
            if figures["growth_mib"] > most:
                break
            longest = f"{length:,}", figures["growth_mib"], figures["seconds"]
        rows.append((way, *longest))
    title = f"The longest context that holds {CONTEXT_BUDGET} MiB, in powers of two up to {LENGTHS[-1]:,}"
    print_table(title, ("Way", "Tokens", "Growth MiB", "Seconds"), rows)


if __name__ == "__main__":
    jobs()
    decoding()
    longest_context()
