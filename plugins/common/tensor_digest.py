"""Digests of a tensor's bytes, computed on the tensor's own device. A CPU and an accelerator give different ones."""

from collections.abc import Sequence

import numpy as np
import torch
import xxhash

CHUNK_BYTES = 1 << 20  # Each has a digest of its own.
BATCH_BYTES = 16 * CHUNK_BYTES  # What an accelerator digests at once. It needs this much scratch memory.

# Arbitrary odd numbers. Multiplying by one wraps around, and loses no bit.
_POSITION_STEP = 0x2545F4914F6CDD1D
_MULTIPLIERS = (0x5851F42D4C957F2D, 0x27BB2EE687B0B0FD, 0x369DEA0F31A53F85)
_WORD_BYTES = 8


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor's memory as a flat view, whatever the order of its axes."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def chunk_digests(data: torch.Tensor) -> torch.Tensor:
    """Return two 64-bit integers for each chunk of a flat tensor of bytes. They stay on its device."""
    if not data.is_cpu:
        return mixed_digests(data)
    memory = data.numpy()
    chunks = (memory[start : start + CHUNK_BYTES] for start in range(0, len(memory), CHUNK_BYTES))
    digests = bytearray().join(xxhash.xxh3_128_digest(chunk.data) for chunk in chunks)
    return torch.from_numpy(np.frombuffer(digests, np.int64).reshape(-1, 2))


def mixed_digests(data: torch.Tensor) -> torch.Tensor:
    """Digest with torch's own operators, which any accelerator has. A word that changes or moves shows in both sums."""
    whole_bytes = len(data) - len(data) % CHUNK_BYTES
    batches = [batch.view(-1, CHUNK_BYTES) for batch in torch.split(data[:whole_bytes], BATCH_BYTES) if len(batch)]
    if whole_bytes < len(data):
        batches.append(data[whole_bytes:].view(1, -1))
    if not batches:
        return torch.empty((0, 2), dtype=torch.int64, device=data.device)
    return torch.cat([_mix(batch) for batch in batches])


def to_host(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """Return the bytes of some small tensors of one dtype, with one transfer for each device."""
    indices_by_device: dict[torch.device, list[int]] = {}
    for index, tensor in enumerate(tensors):
        indices_by_device.setdefault(tensor.device, []).append(index)
    contents = [b""] * len(tensors)
    for indices in indices_by_device.values():
        joined = torch.cat([tensors[index].flatten() for index in indices]).cpu().numpy().tobytes()
        start = 0
        for index in indices:
            contents[index] = joined[start : start + tensors[index].nbytes]
            start += tensors[index].nbytes
    return contents


def _mix(chunks: torch.Tensor) -> torch.Tensor:
    num_spare_bytes = -chunks.shape[1] % _WORD_BYTES
    if num_spare_bytes or chunks.storage_offset() % _WORD_BYTES:
        chunks = torch.cat([chunks, chunks.new_zeros((len(chunks), num_spare_bytes))], dim=1)
    words = chunks.view(torch.int64)
    positions = torch.arange(1, words.shape[1] + 1, dtype=torch.int64, device=words.device)
    mixed = torch.add(words, positions, alpha=_POSITION_STEP)
    halves = mixed.view(torch.int32)
    low = halves[:, 0::2]
    high = halves[:, 1::2]
    low ^= high
    sums = []
    for index, multiplier in enumerate(_MULTIPLIERS):
        mixed *= multiplier
        low ^= high  # This makes the sums non-linear. Without it two swapped words would cancel out.
        if index:
            sums.append(mixed.sum(dim=1))
    return torch.stack(sums, dim=1)
