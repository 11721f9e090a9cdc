import pytest

from tests.pool.programs import check


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_programs_keep_their_budgets_and_plain_torchs_bits(first):
    for seed in range(first, first + 50):
        check(seed)
