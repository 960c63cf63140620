"""How long this engine takes to compute a stretch of a prompt. That says how long a wait for it is worth."""

UNMEASURED_SECONDS_PER_TOKEN = 0.01  # A small model on one core.
UNMEASURED_GPU_SECONDS_PER_TOKEN = 0.0005  # A guess for a large model.
MAX_UNMEASURED_SECONDS = 60.0
MEMORY_SECONDS = 30.0  # Measurements fade over so much time spent computing.


class Pace:
    def __init__(self, hash_block_size: int, hidden_size: int, *, is_on_cpu: bool) -> None:
        self._first_guess = UNMEASURED_SECONDS_PER_TOKEN if is_on_cpu else UNMEASURED_GPU_SECONDS_PER_TOKEN
        self.hash_block_size = hash_block_size
        # At about this position, attending to the tokens before costs a transformer as much as all its weights do.
        self._doubling_position = 6 * max(hidden_size, 1)
        self._work = 0.0
        self._seconds = 0.0

    def work(self, start_tokens: int, end_tokens: int) -> float:
        """Return the cost of a stretch, in tokens at the start of a prompt."""
        middle = (start_tokens + end_tokens) / 2
        return (end_tokens - start_tokens) * (1 + middle / self._doubling_position)

    def record(self, work: float, seconds: float) -> None:
        kept = 0.5 ** (seconds / MEMORY_SECONDS)
        self._work = self._work * kept + work
        self._seconds = self._seconds * kept + seconds

    def seconds(self, start: int, end: int) -> float:
        """Return the time to compute a stretch whose ends count hashes."""
        work = self.work(start * self.hash_block_size, end * self.hash_block_size)
        if not self._work:
            return min(work * self._first_guess, MAX_UNMEASURED_SECONDS)
        return work * self._seconds / self._work
