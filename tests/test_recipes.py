import os
import re
import shlex
import subprocess
import sysconfig

import pytest

from tests.support import ROOT

RECIPES = dict(re.findall(r"^## (.*)\n\n```sh\n(.*)\n```", (ROOT / "docs" / "recipes.md").read_text(), re.MULTILINE))


def test_every_section_has_a_command():
    assert len(RECIPES) == (ROOT / "docs" / "recipes.md").read_text().count("\n## ") == 6


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_the_recipe_runs_within_its_budget(name):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(shlex.split(RECIPES[name]), cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert re.search(r"Peak [\d.]+ MiB of [\d.]+ MiB on cpu\. Moved [\d.]+ [MG]iB", result.stderr), result.stderr[
        -4000:
    ]
    assert "OVER" not in result.stderr
