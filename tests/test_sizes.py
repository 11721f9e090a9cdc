import numpy as np
import pytest

from torch_memkit._sizes import parse_size


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (0, 0),
        (np.int64(7), 7),
        ("512MiB", 512 << 20),
        ("1.5 gb", 1_500_000_000),
        (" .5\tKIB\r\n", 512),
        ("4.35kB", 4350),
        ("2 TiB", 2 << 40),
        ("100", 100),
        ("100 bytes", 100),
    ],
)
def test_sizes_are_read_as_users_write_them(size, expected):
    assert parse_size(size) == expected


@pytest.mark.parametrize("size", ["", "GiB", "1,5 GB", "1G", "-1MiB", "1e9", "1 MiB 2", "9" * 99, -1, 2**63])
def test_an_unclear_size_is_refused(size):
    with pytest.raises(ValueError, match="size"):
        parse_size(size)


@pytest.mark.parametrize("size", [1.5, True, None, b"1MiB"])
def test_other_types_are_refused(size):
    with pytest.raises(TypeError, match="int of bytes or a string"):
        parse_size(size)
