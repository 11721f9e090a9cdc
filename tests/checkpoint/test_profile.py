import random

from torch_memkit.planning._profile import Profile


def test_a_profile_in_blocks_equals_a_plain_list():
    generator = random.Random(0)
    for length in (1, 2, 9, 10, 97):
        live = [generator.randrange(-50, 50) for _ in range(length)]
        profile = Profile(live)
        for _ in range(300):
            first, end, nbytes = generator.randint(0, length), generator.randint(0, length), generator.randrange(9)
            assert profile.peak(first, end) == max(live[first:end], default=0)
            profile.add(first, end, nbytes)
            live[first:end] = [each + nbytes for each in live[first:end]]
