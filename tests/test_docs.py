import re

import pytest

from tests.support import ROOT

SAMPLES = {
    f"{page.stem}-{index}": code
    for page in sorted((ROOT / "docs").glob("*.md"))
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.filterwarnings("ignore:.*(no accelerator|fork)")
@pytest.mark.parametrize("name", SAMPLES)
def test_the_sample_runs(name):
    exec(SAMPLES[name], {})
