"""`python -m tests.cuda_emulator ARGUMENT...` runs Python with a CUDA device: a GPU if there is one, else emulated."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import torch

from torch_memkit._native import build

HERE = Path(__file__).parent
SOURCES = sorted((HERE / "runtime").iterdir())


def library():
    headers = Path(torch.__file__).parent.parent / "nvidia" / "cu13" / "include"
    key = hashlib.sha256(b"".join([str(torch.version.cuda).encode(), *(file.read_bytes() for file in SOURCES)]))
    built = build.library_path().parent / f"cuda-emulator-{key.hexdigest()[:16]}" / "libcuda.so.1"
    if not built.exists():
        if not (headers / "crt").exists():
            wanted = f"nvidia-cuda-crt=={torch.version.cuda or '13.0'}.*"
            sys.exit(f"The emulator needs a CUDA 13 build of torch, and: pip install '{wanted}'")
        built.parent.mkdir(parents=True, exist_ok=True)
        partial = built.with_name(f"{os.getpid()}.so")
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1", "-isystem", headers]
        unit = "".join(f'#include "{file}"\n' for file in SOURCES if file.suffix == ".cpp")
        subprocess.run([*build.compiler(), *flags, "-x", "c++", "-", "-o", partial], input=unit.encode(), check=True)
        partial.replace(built)
    return built


environment = dict(os.environ)
if not torch.cuda.is_available():
    environment["LD_PRELOAD"] = " ".join(filter(None, [str(library()), os.environ.get("LD_PRELOAD")]))
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE / "startup"), os.environ.get("PYTHONPATH")]))
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)
