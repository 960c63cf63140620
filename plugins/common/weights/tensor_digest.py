"""Digests of tensors' bytes, computed on each tensor's own device. A CPU and an accelerator give different ones."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import xxhash

from mooncake_conn.weights import num_threads

BATCH_BYTES = 16 << 20  # What an accelerator digests at once. It needs twice this much scratch memory.

# Arbitrary odd numbers. Multiplying by one wraps around, and loses no bit.
_POSITION_STEP = 0x2545F4914F6CDD1D
_MULTIPLIERS = (0x5851F42D4C957F2D, 0x27BB2EE687B0B0FD, 0x369DEA0F31A53F85)
_WORD_BYTES = 8


def digest_tensors(tensors: Iterable[torch.Tensor]) -> list[bytes]:
    """Digest each tensor's memory. An accelerator gets all of its work before the first result is read."""
    memories = [_memory_of(tensor) for tensor in tensors]
    with ThreadPoolExecutor(num_threads()) as threads:
        pending = [threads.submit(_digest_on_cpu, data) if data.is_cpu else mix(data) for data in memories]
    return [each.result() if isinstance(each, Future) else each.cpu().numpy().tobytes() for each in pending]


def mix(data: torch.Tensor) -> torch.Tensor:
    """Digest bytes with operators that any accelerator has. A word that changes or moves shows in two sums."""
    return torch.stack([total for batch in torch.split(data, BATCH_BYTES) for total in _sums(batch)])


def _digest_on_cpu(data: torch.Tensor) -> bytes:
    return xxhash.xxh3_128_digest(data.numpy().data)


def _memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the bytes from a tensor's first element to its last, whatever its strides and its padding."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((last + 1 if tensor.numel() else 0,), (1,)).view(torch.uint8)


def _sums(batch: torch.Tensor) -> list[torch.Tensor]:
    num_spare_bytes = -len(batch) % _WORD_BYTES
    if num_spare_bytes or batch.storage_offset() % _WORD_BYTES:
        batch = torch.cat([batch, batch.new_zeros(num_spare_bytes)])
    words = batch.view(torch.int64)
    positions = torch.arange(1, len(words) + 1, dtype=torch.int64, device=words.device)
    mixed = torch.add(words, positions, alpha=_POSITION_STEP)
    halves = mixed.view(torch.int32)
    low = halves[0::2]
    high = halves[1::2]
    low ^= high
    sums = []
    for multiplier in _MULTIPLIERS:
        mixed *= multiplier
        low ^= high  # This makes the sums non-linear. Without it two swapped words would cancel out.
        sums.append(mixed.sum())
    return sums[1:]
