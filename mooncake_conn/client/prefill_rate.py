"""How long this engine takes to compute a stretch of a prompt. That says how long a wait for it is worth."""

from collections import deque

UNMEASURED_SECONDS_PER_TOKEN = 0.01  # A small model on one core.
UNMEASURED_GPU_SECONDS_PER_TOKEN = 0.0005  # A guess for a large model.
MAX_UNMEASURED_SECONDS = 60.0
NUM_TIMED_STEPS = 32


class PrefillRate:
    def __init__(self, hash_block_size: int, hidden_size: int, step_tokens: int, *, is_on_cpu: bool) -> None:
        self._first_guess = UNMEASURED_SECONDS_PER_TOKEN if is_on_cpu else UNMEASURED_GPU_SECONDS_PER_TOKEN
        self.hash_block_size = hash_block_size
        # At about this position, attending to the tokens before costs a transformer as much as all its weights do.
        self._doubling_position = 6 * max(hidden_size, 1)
        self._step_tokens = step_tokens
        self._is_warm = False
        self._steps: deque[tuple[float, float]] = deque(maxlen=NUM_TIMED_STEPS)  # Seconds per unit of work, and work.
        self._seconds_per_work: float | None = None

    def work(self, start_tokens: int, end_tokens: int) -> float:
        """Return the cost of a stretch, in tokens at the start of a prompt."""
        middle = (start_tokens + end_tokens) / 2
        return (end_tokens - start_tokens) * (1 + middle / self._doubling_position)

    def record(self, work: float, seconds: float) -> None:
        """Take the median over the recent work, which a stalled step does not move. The first step warms up."""
        if not self._is_warm:
            self._is_warm = True
            return
        self._steps.append((seconds / work, work))
        work_to_median = sum(step_work for _, step_work in self._steps) / 2
        for seconds_per_work, step_work in sorted(self._steps):
            work_to_median -= step_work
            if work_to_median <= 0:
                self._seconds_per_work = seconds_per_work
                return

    def seconds(self, start: int, end: int) -> float:
        """Return the time to compute a stretch whose ends count hashes."""
        work = self.work(start * self.hash_block_size, end * self.hash_block_size)
        if self._seconds_per_work is None:
            return min(work * self._first_guess, MAX_UNMEASURED_SECONDS)
        return work * self._seconds_per_work

    def step_seconds(self, start: int) -> float:
        """Return the time of a whole step from a length in hashes on, or 0 if nothing has been measured."""
        start_tokens = start * self.hash_block_size
        return self.work(start_tokens, start_tokens + self._step_tokens) * (self._seconds_per_work or 0)
