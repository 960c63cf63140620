"""A digest of a tensor's bytes, computed on the tensor's own device."""

import torch

# Words that are digested at once. The scratch memory is two such chunks, 16 MiB, whatever the tensor's size.
CHUNK_WORDS = 1 << 20

# Arbitrary odd numbers. Multiplying by one wraps around, and loses no bit.
_POSITION_STEP = 0x2545F4914F6CDD1D
_MULTIPLIERS = (0x5851F42D4C957F2D, 0x27BB2EE687B0B0FD)


def as_words(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor's memory as a flat view of 64-bit integers, or of bytes if it is not aligned for that."""
    flat = tensor.detach().as_strided((tensor.numel(),), (1,))
    offset_bytes = int(flat.storage_offset()) * flat.element_size()
    is_aligned = flat.nbytes % 8 == 0 and offset_bytes % 8 == 0
    return flat.view(torch.int64 if is_aligned else torch.uint8)


def tensor_digest(tensor: torch.Tensor) -> torch.Tensor:
    """Return one 64-bit integer, still on the device, that changes if any word changes or moves."""
    words = as_words(tensor)
    total = torch.zeros(1, dtype=torch.int64, device=words.device)
    for start in range(0, len(words), CHUNK_WORDS):
        chunk = words[start : start + CHUNK_WORDS]
        mixed = torch.arange(start + 1, start + 1 + len(chunk), dtype=torch.int64, device=words.device)
        mixed *= _POSITION_STEP
        mixed += chunk
        # The shifts make the sum non-linear. Without them two swapped words would cancel out.
        for multiplier in _MULTIPLIERS:
            mixed ^= mixed >> 31
            mixed *= multiplier
        total += mixed.sum()
    return total
