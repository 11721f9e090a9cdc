"""A torch that is not as a tool assumes disables that tool, and no other."""

import ast
import re

import pytest

from tests.support import ROOT, run_python
from torch_memkit import _native

CALLS = """
    model = torch.nn.Linear(2, 2)
    calls = {
        "lazy_alloc": lambda: memkit.lazy_alloc().__enter__() or memkit._native._C.exchange_lazy(False),
        "auto_checkpoint": lambda: memkit.auto_checkpoint(torch.nn.Linear(2, 2), "1MiB", torch.ones(2)),
        "offload_weights": lambda: memkit.offload_weights(torch.nn.Linear(2, 2), "1MiB"),
        "DataLoader": lambda: list(memkit.DataLoader([1])),
        "schedule": lambda: memkit.schedule(torch.fx.symbolic_trace(model), torch.ones(2)),
        "track": lambda: memkit.track().__enter__(),
    }
    for name, call in calls.items():
        try:
            call()
        except RuntimeError as error:
            assert f"disabled, because torch {torch.__version__} is not as it assumes" in str(error), error
            print(name)
"""
CHANGES = {
    "a private import": ("del torch.utils.data._utils.collate.collate_str_fn", ["DataLoader"]),
    "a private name": ("del torch._C._swap_tensor_impl", ["offload_weights"]),
    "a use count": ("torch.Tensor._use_count = lambda self: 2", ["lazy_alloc", "auto_checkpoint", "offload_weights"]),
    "the key of factories": (
        "taken = torch.library.Library('_', 'IMPL'); taken.fallback(print, 'DeferredInit')",
        ["lazy_alloc", "offload_weights"],
    ),
    "the key of the tape": (
        "taken = torch.library.Library('aten', 'IMPL'); taken.impl('sin', print, 'Negative')",
        ["auto_checkpoint"],
    ),
    "an error's text": ("torch._subclasses.FakeTensor.tolist = lambda self: [][0]", ["schedule"]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_torch_disables_only_the_tools_that_rest_on_it(name):
    change, disabled = CHANGES[name]
    forget = "import sys; [sys.modules.pop(name) for name in list(sys.modules) if name.startswith('torch_memkit')]"
    script = f"\n    {forget}\n    {change}\n    import torch_memkit as memkit{CALLS}"
    assert run_python(script).stdout.split() == disabled


def test_the_checks_leave_the_callers_modes_and_generator_alone():
    run_python("""
        before = torch.get_rng_state()
        with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"):
            for tool in ("lazy_alloc", "auto_checkpoint", "schedule", "replay"):
                memkit._supported.require(tool)
        assert torch.equal(torch.get_rng_state(), before)
    """)


def test_every_private_name_that_a_function_reaches_through_torch_is_checked():
    folder = ROOT / "torch_memkit" / "_compat"
    checked = (folder / "assumptions.py").read_text()
    for file in set(folder.glob("*.py")) - {folder / "assumptions.py"}:
        functions = [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.FunctionDef)]
        source = "\n".join(
            ast.unparse(node)
            for function in functions
            for node in ast.walk(function)
            if isinstance(node, ast.Attribute)
        )
        for path in re.findall(r"(?m)^torch\.(_(?!_file__)[\w.]+)$", source):
            assert f'"{path}' in checked, f"{file.name} uses torch.{path}"


def test_the_stub_has_the_extensions_names():
    def public(owner):
        return {name for name in vars(owner) if not name.startswith("_")}

    def declared(body):
        return {n.name: n for n in body if isinstance(n, ast.FunctionDef | ast.ClassDef) and not n.name.startswith("_")}

    stub = declared(ast.parse((ROOT / "torch_memkit" / "_native" / "_C.pyi").read_text()).body)
    assert set(stub) == public(_native.extension())
    for name, node in stub.items():
        if isinstance(node, ast.ClassDef):
            assert set(declared(node.body)) == public(getattr(_native.extension(), name))
