import random

from torch_memkit._lifetimes import Lifetimes, Step


def test_the_profile_is_what_counting_at_each_step_gives():
    generator = random.Random(0)
    for _ in range(200):
        sizes = [generator.randrange(100) for _ in range(6)]
        steps = [Step(tuple(generator.choices(range(6), k=2)), generator.randrange(9)) for _ in range(7)]
        outputs, order = set(generator.sample(range(6), 2)), generator.sample(range(7), 7)
        expected = []
        for position, index in enumerate(order):
            born = {storage for i in order[: position + 1] for storage in steps[i].uses}
            wanted = outputs.union(*(steps[i].uses for i in order[position:]))
            expected.append(sum(sizes[storage] for storage in born & wanted) + steps[index].workspace)
        assert Lifetimes(sizes, steps, outputs).profile(order) == expected
        assert Lifetimes(sizes, steps, outputs).peak(order) == max(expected)


def test_no_steps_need_no_memory():
    assert Lifetimes([], []).peak() == 0
