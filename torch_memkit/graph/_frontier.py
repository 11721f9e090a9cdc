"""A partial order under construction: which steps can run next, and what each would allocate and free."""

from torch_memkit._lifetimes import Lifetimes
from torch_memkit.graph._problem import Precedence


class Frontier:
    def __init__(self, memory: Lifetimes, precedence: Precedence) -> None:
        self.sizes, self.outputs, self.precedence = memory.sizes, memory.outputs, precedence
        self.uses = [[storage for storage in set(step.uses) if memory.sizes[storage]] for step in memory.steps]
        self.users: list[list[int]] = [[] for _ in memory.sizes]
        for step, storages in enumerate(self.uses):
            for storage in storages:
                self.users[storage].append(step)
        self.users_left = [len(users) for users in self.users]
        # When one user is left, the sum is that user.
        self._sum_left = [sum(users) for users in self.users]
        self._waits = [len(earlier) for earlier in precedence.before]
        # Kept up to date, since a step with thousands of inputs is asked about once for each of them.
        self._growth = [0] * len(self.uses)
        for storage, users in enumerate(self.users):
            if users:
                self._growth[users[0]] += self.sizes[storage]
            if len(users) == 1 and storage not in self.outputs:
                self._growth[users[0]] -= self.sizes[storage]
        self.done = [False] * len(self.uses)
        self.order: list[int] = []

    def is_ready(self, step: int) -> bool:
        return not (self._waits[step] or self.done[step])

    def growth(self, step: int) -> int:
        """The bytes that `step` would allocate, less those that it would free. A storage's first user makes it."""
        return self._growth[step]

    def run(self, step: int) -> list[int]:
        """Append `step`. Returns the steps that became ready, and the ready ones that now free more."""
        self.done[step] = True
        self.order.append(step)
        changed = []
        for later in self.precedence.after[step]:
            self._waits[later] -= 1
            if not self._waits[later]:
                changed.append(later)
        for storage in self.uses[step]:
            self.users_left[storage] -= 1
            self._sum_left[storage] -= step
            if self.users_left[storage] == 1 and storage not in self.outputs:
                last = self._sum_left[storage]
                self._growth[last] -= self.sizes[storage]
                if not self._waits[last]:
                    changed.append(last)
        return changed

    def rewind(self, length: int) -> None:
        """Take back all but the first `length` steps."""
        while len(self.order) > length:
            step = self.order.pop()
            self.done[step] = False
            for later in self.precedence.after[step]:
                self._waits[later] += 1
            for storage in self.uses[step]:
                if self.users_left[storage] == 1 and storage not in self.outputs:
                    self._growth[self._sum_left[storage]] += self.sizes[storage]
                self.users_left[storage] += 1
                self._sum_left[storage] += step
