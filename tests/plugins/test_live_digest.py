"""A snapshot of a model shows every change. The accelerators' digest runs on CPU tensors here."""

import gc
import weakref
from types import SimpleNamespace

import pytest

from tests.conftest import require_module

require_module("torch")

import torch  # noqa: E402

from mooncake_conn_plugins.common.errors import UnsupportedError  # noqa: E402
from mooncake_conn_plugins.common.weights import tensor_digest  # noqa: E402
from mooncake_conn_plugins.common.weights.live_digest import Snapshot  # noqa: E402
from mooncake_conn_plugins.common.weights.tensor_digest import digest_tensors, mix  # noqa: E402

BATCH_BYTES = 1 << 16


def test_each_change_shows_in_both_sums_of_its_own_batch(monkeypatch):
    monkeypatch.setattr(tensor_digest, "BATCH_BYTES", BATCH_BYTES)
    data = torch.randint(256, (3 * BATCH_BYTES + 13,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    before = mix(data)
    for position in (0, 7, BATCH_BYTES, 3 * BATCH_BYTES - 1, len(data) - 1):
        changed = data.clone()
        changed[position] ^= 128
        assert (mix(changed) != before).tolist() == [index // 2 == position // BATCH_BYTES for index in range(8)]
    swapped = torch.cat([data[8:16], data[:8], data[16:]])
    assert (mix(swapped) != before)[:2].all()
    assert torch.equal(mix(torch.cat([data[:3], data])[3:]), before)
    assert mix(data[:0]).tolist() == [0, 0]


def test_the_accelerators_digest_reads_nothing_on_the_host():
    assert mix(torch.empty(1000, dtype=torch.uint8, device="meta")).device.type == "meta"  # It has no bytes to read.


@pytest.mark.cuda
def test_a_gpu_digests_as_its_operators_do_on_a_cpu():
    data = torch.arange(10**7, dtype=torch.int32)
    assert digest_tensors([data.cuda()]) == [mix(data.view(torch.uint8)).numpy().tobytes()]


class Kernel(SimpleNamespace):
    def apply(self): ...


class Quantized(torch.Tensor):
    """A subclass with no memory of its own, as torchao makes them."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes):
        tensor = torch.Tensor._make_wrapper_subclass(cls, codes.shape)
        tensor.codes = codes
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


class Flattened(Quantized):
    def __tensor_flatten__(self):
        return ["codes"], None


class Layer(torch.nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(256, 256)
        self.padded = torch.nn.Parameter(torch.ones(64, 512).to(torch.float8_e4m3fn)[:, :256], requires_grad=False)
        self.register_buffer("table", torch.ones(64), persistent=False)
        self.joined_gates = (self.weight.data.clone(), None)
        self.packed = Flattened(torch.ones(64))
        self.quant_method = Kernel(kernel=Kernel(scales=torch.ones(4)))
        self._k_scale_float = 1.0
        self.window = 64
        self.kv_cache = torch.zeros(4)
        self.topk_indices_buffer = torch.zeros(4)


def snapshot(model):
    return Snapshot(model, (__name__,))


@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("weight", lambda layer: layer.weight.data[201, 3].mul_(-1)),
        ("weight", lambda layer: layer.weight.data.copy_(layer.weight.data.roll(1, 0))),
        ("weight", lambda layer: setattr(layer.weight, "data", layer.weight.data.t())),
        ("bias", lambda layer: setattr(layer, "bias", None)),
        ("padded", lambda layer: layer.padded.view(torch.uint8)[-1, -1].add_(1)),
        ("table", lambda layer: layer.table[5].zero_()),
        ("joined_gates.0", lambda layer: layer.joined_gates[0][5, 5].zero_()),
        ("packed.codes", lambda layer: layer.packed.codes[5].zero_()),
        ("quant_method.kernel.scales", lambda layer: layer.quant_method.kernel.scales[1].zero_()),
        ("_k_scale_float", lambda layer: setattr(layer, "_k_scale_float", 2.0)),
        ("window", lambda layer: setattr(layer, "window", 32)),
    ],
)
def test_a_changed_value_is_named_and_gives_replicas_one_new_digest(path, change):
    layers = [Layer(), Layer()]
    layers[1].rank = 1
    starts = [snapshot(layer) for layer in layers]
    for layer in layers:
        change(layer)
    first, second = (snapshot(layer) for layer in layers)
    assert (first.changed_values(starts[0]), first.changed_code(starts[0])) == ([path], [])
    assert first.digest(starts[0]) == second.digest(starts[1]) != starts[0].digest()


@pytest.mark.parametrize(
    "change",
    [
        lambda layer, _: layer.register_forward_pre_hook(print),
        lambda layer, _: setattr(layer, "forward", print),
        lambda layer, _: setattr(layer, "__class__", type("Other", (Layer,), {})),
        lambda layer, _: setattr(layer, "quant_method", object()),
        lambda _, patch: patch.setattr(torch.nn.Linear, "forward", lambda *_: None),
        lambda layer, _: setattr(layer.quant_method.kernel, "apply", print),
        lambda _, patch: patch.setattr(Kernel, "apply", print),
        lambda _, patch: patch.setitem(torch.nn.modules.module._global_forward_hooks, 1, print),
    ],
    ids=["hook", "forward", "class", "helper", "patched class", "helper's method", "helper's class", "global hook"],
)
def test_changed_code_is_seen(change, monkeypatch):
    layer = Layer()
    start = snapshot(layer)
    change(layer, monkeypatch)
    assert snapshot(layer).changed_code(start)


def test_scratch_and_loaders_may_change_and_no_tensor_is_kept():
    layer = Layer()
    start = snapshot(layer)
    layer.kv_cache += 1
    layer.topk_indices_buffer += 1
    layer.weight_loader = print
    old_weight = weakref.ref(layer.weight)
    layer.weight = torch.nn.Parameter(layer.weight.data.clone())
    gc.collect()
    now = snapshot(layer)
    assert (now.changed_values(start), now.changed_code(start), old_weight()) == ([], [], None)
    assert now.digest(start) == start.digest()


def test_views_of_the_kv_cache_are_not_read_whatever_their_names():
    layer = Layer()
    layer.quant_method.token_scales = layer.kv_cache[1:]
    addresses = [range(layer.kv_cache.data_ptr(), layer.kv_cache.data_ptr() + layer.kv_cache.nbytes)]
    start = Snapshot(layer, (__name__,), addresses)
    layer.kv_cache += 1
    assert Snapshot(layer, (__name__,), addresses).changed_values(start) == []
    assert snapshot(layer).changed_values(start) == ["quant_method.token_scales"]


@pytest.mark.parametrize("tensor", [Quantized(torch.ones(4)), torch.ones(4).to_sparse()], ids=["subclass", "sparse"])
def test_a_tensor_that_cannot_be_read_is_refused(tensor):
    layer = Layer()
    layer.odd = tensor
    with pytest.raises(UnsupportedError, match="odd cannot be read"):
        snapshot(layer)
