import re

import pytest

from benchmarks import __main__ as bench
from tests.support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = {
    f"{page.stem}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.filterwarnings("ignore:.*(no accelerator|fork)")
@pytest.mark.parametrize("name", SAMPLES)
def test_the_sample_runs(name):
    exec(SAMPLES[name], {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_lead_somewhere(page):
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_a_benchmark_replaces_only_its_own_tables(tmp_path):
    page = tmp_path / "benchmarks.md"
    page.write_text(bench.PAGE.read_text())
    for name in bench.NAMES:
        bench.replace_section(page, name, f"new {name} \\1")
    assert re.findall(r"-->\nnew (\w+) \\1\n<!--", page.read_text()) == bench.NAMES
    assert "|" not in page.read_text() and "## Tracking" in page.read_text()
