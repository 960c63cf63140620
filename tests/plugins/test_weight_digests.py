"""Digests and checksums of tensors that span several chunks. The accelerators' digest runs on CPU tensors here."""

import pytest

from tests.conftest import require_module

require_module("torch")

import torch  # noqa: E402

from mooncake_conn_plugins.common import tensor_digest  # noqa: E402
from mooncake_conn_plugins.common.checksums import Checksums, TensorRef  # noqa: E402
from mooncake_conn_plugins.common.tensor_digest import CHUNK_BYTES, chunk_digests, mixed_digests  # noqa: E402


def random_bytes(length):
    return torch.randint(256, (length,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("digest", [chunk_digests, mixed_digests])
def test_each_change_shows_in_both_halves_of_its_own_chunks_digest(digest, monkeypatch):
    monkeypatch.setattr(tensor_digest, "BATCH_BYTES", 2 * CHUNK_BYTES)
    data = random_bytes(3 * CHUNK_BYTES + 13)
    before = digest(data)
    for position in (0, 7, CHUNK_BYTES, 3 * CHUNK_BYTES - 1, len(data) - 1):
        changed = data.clone()
        changed[position] ^= 128
        assert (digest(changed) != before).tolist() == [[chunk == position // CHUNK_BYTES] * 2 for chunk in range(4)]
    swapped = torch.cat([data[8:16], data[:8], data[16:]])
    assert (digest(swapped) != before)[0].all()
    unaligned = torch.cat([data[:3], data])[3:]
    assert torch.equal(digest(unaligned), before)
    assert digest(data[:0]).shape == (0, 2)


def test_the_accelerators_digest_reads_nothing_on_the_host():
    digests = chunk_digests(torch.empty(CHUNK_BYTES + 8, dtype=torch.uint8, device="meta"))  # It has no bytes to read.
    assert (digests.device.type, digests.shape) == ("meta", (2, 2))


@pytest.mark.parametrize("edited", [None, 5, CHUNK_BYTES + 5, 3 * CHUNK_BYTES + 50, 4 * CHUNK_BYTES + 5])
def test_a_write_that_was_seen_hides_no_edit_beside_it(edited):
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(random_bytes(5 * CHUNK_BYTES), requires_grad=False)
    checksums = Checksums(lambda: [module])
    checksums.adopt()
    if edited:
        module.weight[edited] ^= 1
    ref = TensorRef(module, "weight")
    span = range(CHUNK_BYTES + 10, 3 * CHUNK_BYTES + 10)
    checksums.before_write(ref, span, is_dense=True)
    module.weight[span.start : span.stop] = 0
    checksums.after_write(ref, span)
    assert checksums.hold() == (edited is None)
