"""`python -m tests.cuda_emulator ARGUMENT...` runs Python with a CUDA device: a GPU if there is one, else emulated."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import torch

from torch_memkit._native import build

SOURCE = Path(__file__).with_name("cudart.cpp")


def library():
    folder = build.library_path().parent / f"cuda-emulator-{hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:16]}"
    built = folder / "libcuda.so.1"
    if not built.exists():
        headers = Path(torch.__file__).parent.parent / "nvidia" / "cu13" / "include"
        if not (headers / "crt").exists():
            sys.exit("The emulator needs a CUDA 13 build of torch, and: pip install 'nvidia-cuda-crt==13.0.*'")
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"{os.getpid()}.so"
        flags = ["-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1"]
        subprocess.run([*build.compiler(), *flags, f"-I{headers}", SOURCE, "-o", partial], check=True)
        partial.replace(built)
    return built


environment = dict(os.environ)
if not torch.cuda.is_available():
    environment["LD_PRELOAD"] = " ".join(filter(None, [str(library()), os.environ.get("LD_PRELOAD")]))
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)
