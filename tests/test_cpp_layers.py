import pytest

from tools.cpp import wrong_includes

LAYERS = ["top", "left | right", "*", "core"]


@pytest.mark.parametrize(
    ("file", "included", "fault"),
    [
        ("top/a.cpp", "core/deep/b.h", None),
        ("left/a.cpp", "left/b.h", None),
        ("left/a.h", "shared.h", None),
        ("left/a.h", "right/b.h", "left/a.h includes right/b.h, but right is not below left."),
        ("core/deep/a.h", "shared.h", "core/deep/a.h includes shared.h, but * is not below core."),
        ("new/a.h", "core/b.h", "new/a.h is in no layer."),
    ],
)
def test_a_file_may_include_only_from_below(file, included, fault, tmp_path):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f'#include <vector>\n#include "{included}"\n')
    assert wrong_includes(tmp_path, LAYERS) == [fault] * bool(fault)
