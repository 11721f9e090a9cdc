"""The long run: python -m tests.pool FIRST_SEED COUNT"""

import faulthandler
import gc
import sys

import torch

from tests.pool.programs import check

torch.set_num_threads(1)
check(0)
gc.freeze()  # Or each collection would go through all that has been imported.
first, count = map(int, sys.argv[1:])
faults = 0
for seed in range(first, first + count):
    faulthandler.dump_traceback_later(300, exit=True)  # A hang is a fault too.
    try:
        check(seed)
    except Exception as error:
        faults += 1
        print(f"seed {seed}: {type(error).__name__}: {str(error)[:300]}", flush=True)
    if (seed + 1 - first) % 1000 == 0 or seed + 1 == first + count:
        print(f"{seed + 1 - first} programs, {faults} faults", flush=True)
sys.exit(faults > 0)
