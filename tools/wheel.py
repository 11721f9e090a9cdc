"""Build a wheel for this Python that carries the extension for several torches: python -m tools.wheel FOLDER VERSION...

Each torch is downloaded without its dependencies, and is never imported. The wheel gets the oldest manylinux tag that
auditwheel finds true of it, so build it on the oldest system that it is to serve.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torch_memkit._native import build

ROOT = Path(__file__).parent.parent
# Torch has loaded these by the time that the extension is.
_TORCHS_LIBRARIES = ("libc10.so", "libtorch_cpu.so", "libtorch_python.so")


def run_module(*arguments: object) -> None:
    """Auditwheel looks for patchelf on the PATH."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], check=True, env=os.environ | {"PATH": path}, stdout=sys.stderr
    )


def torch_of(version: str, scratch: Path) -> build.Torch:
    installed = build.Torch.installed()
    if installed.release == version:
        return installed
    shutil.rmtree(folder := scratch / "torch", ignore_errors=True)
    run_module(
        "uv", "pip", "install", "-q", "--python", sys.executable, "--no-deps", "--target", folder, f"torch=={version}"
    )
    facts = dict(re.findall(r"^(\w+) = '(.*)'$", (folder / "torch" / "version.py").read_text(), re.MULTILINE))
    return build.Torch(folder / "torch", facts["__version__"], facts["git_version"])


def build_wheel(folder: Path, versions: Sequence[str]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.absolute()) as name:
        scratch = Path(name)
        run_module("uv", "build", "-q", "--wheel", "--python", sys.executable, "-o", scratch / "pure", ROOT)
        run_module("wheel", "unpack", "-d", scratch / "unpacked", *(scratch / "pure").glob("*.whl"))
        (tree,) = (scratch / "unpacked").iterdir()
        for version in versions:
            torch = torch_of(version, scratch)
            carried = build.carried_path(tree / "torch_memkit" / "csrc", torch)
            if carried is None:
                raise SystemExit(f"torch {torch.version} is not one of PyTorch's own CPU or CUDA builds.")
            carried.parent.mkdir(exist_ok=True)
            subprocess.run(["strip", "-o", carried, build.build(torch=torch)], check=True)

        python = f"cp{sys.version_info.major}{sys.version_info.minor}"
        tag = f"{python}-{python}{sys.abiflags}-{sysconfig.get_platform().replace('-', '_')}"
        (record,) = tree.glob("*.dist-info/WHEEL")
        record.write_text(record.read_text().replace("Purelib: true", "Purelib: false").replace("py3-none-any", tag))
        run_module("wheel", "pack", "-d", scratch, tree)
        excluded = (f"--exclude={library}" for library in _TORCHS_LIBRARIES)
        run_module("auditwheel", "repair", *excluded, "-w", scratch / "repaired", *scratch.glob("*.whl"))
        (wheel,) = (scratch / "repaired").iterdir()
        return wheel.replace(folder / wheel.name)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    print(build_wheel(Path(sys.argv[1]), sys.argv[2:]))
