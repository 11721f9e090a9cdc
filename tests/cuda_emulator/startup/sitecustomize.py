"""Installs the stand-in kernels when CUDA starts, so that any program runs unchanged, and so do its children."""

import importlib.machinery
import sys
from pathlib import Path


def install_kernels():
    sys.path.append(str(Path(__file__).parents[3]))
    importlib.import_module("tests.cuda_emulator.install").install()


class AfterImportingCuda:
    def find_spec(self, name, path, target=None):
        if name != "torch.cuda":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), module._lazy_call(install_kernels))
        return spec


sys.meta_path.insert(0, AfterImportingCuda())
