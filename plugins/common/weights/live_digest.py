"""A model as it is in memory. Two snapshots of it show a change of any size, whatever route it took."""

import functools
import inspect
import re
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
import xxhash

from ..errors import UnsupportedError
from .tensor_digest import digest_tensors

# Names of what changes by itself while an engine loads or serves. A parameter counts whatever its name.
_SCRATCH = re.compile(
    r"kv_cache$|kv_view_cache$|_[kv]_scale_cache$|_stacked(_2d)?$|^adapter_enabled$|^(bmm[12]|o_sf)_scale$|_time$"
    r"|hidden_states$|positions$|inputs?_embeds$|^per_layer_embeddings$"
    r"|workspace|scratch|(^|_)buf(fer)?s?$|^cg_buf_|^_cached_|_do_torchao_reload$"
)
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training"}
_GLOBAL_HOOKS = (torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks)
_MAX_HELPER_DEPTH = 3  # Such as a layer's quantization method, that method's kernel, and the kernel's scales.


class Snapshot:
    """Reads all that can be reached from `root`: modules, and the objects that they hold from `helper_packages`.

    It never reads views of `kv_caches`, whose memory may not all be mapped.
    Raises UnsupportedError if a tensor cannot be read. Once made, it keeps no tensor alive.
    """

    def __init__(self, root: object, helper_packages: tuple[str, ...] = (), kv_caches: Collection[range] = ()) -> None:
        self.has_hidden_weights = False  # A layer has handed its weight to a CPU kernel, and kept only a handle.
        self._helper_packages = helper_packages
        self._kv_caches = kv_caches  # By address.
        self._values: dict[str, object] = {}  # Tensors' digests, and floats.
        self._options: dict[str, object] = {}  # Other scalars. Many say where the engine runs, and differ in replicas.
        self._code: dict[str, object] = {"the hooks of all modules": [key for hooks in _GLOBAL_HOOKS for key in hooks]}
        self._helper_code: dict[str, object] = {}  # Helpers may be made on first use, so a new one is no change.
        self._addresses: dict[str, int] = {}
        self._seen: set[int] = set()
        self._tensors: dict[str, torch.Tensor] = {}
        self._visit("", root, depth=0)
        self._read_tensors()

    def digest(self, start: "Snapshot | None" = None) -> str:
        """Return a text that is equal in replicas with equal weights. Options count if they differ from the start's."""
        changed = _differences(self._options, start._options) if start else []
        content = sorted(self._values.items()), [(path, self._options.get(path)) for path in sorted(changed)]
        return xxhash.xxh3_128_hexdigest(repr(content).encode())

    def changed_values(self, start: "Snapshot") -> list[str]:
        return _differences(self._values, start._values) + _differences(self._options, start._options)

    def changed_code(self, start: "Snapshot") -> list[str]:
        replaced = [path for path, code in start._helper_code.items() if self._helper_code.get(path) != code]
        return _differences(self._code, start._code) + replaced

    def moved_tensors(self, start: "Snapshot") -> list[str]:
        return [path for path, address in start._addresses.items() if self._addresses.get(path) != address]

    def _visit(self, path: str, value: Any, depth: int) -> None:
        if value is None or isinstance(value, (int, str)):
            if depth <= 1:
                self._options[path] = value
        elif isinstance(value, float):
            self._values[path] = repr(value)
        elif isinstance(value, torch.nn.Module):
            if self._is_new(value):
                self._visit_module(path, value)
        elif isinstance(value, torch.Tensor):
            self._visit_tensor(path, value)
        elif isinstance(value, (list, tuple)):
            self._visit_all(path, enumerate(value), depth)
        elif isinstance(value, Mapping):
            self._visit_all(path, ((key, each) for key, each in value.items() if isinstance(key, (int, str))), depth)
        else:
            self._visit_object(path, value, depth)

    def _visit_object(self, path: str, value: object, depth: int) -> None:
        kind: Any = type(value)
        if depth == 0 and callable(value) and "load" not in path.rpartition(".")[2]:  # Trainers patch loaders.
            self._code[path] = _identify(value)
        is_helper = kind.__module__.startswith(self._helper_packages)
        if is_helper and depth < _MAX_HELPER_DEPTH and self._is_new(value):
            self._helper_code[path] = kind, [_identify(getattr(value, name)) for name in _compute_methods(kind)]
            self._visit_all(path, getattr(value, "__dict__", {}).items(), depth + 1)

    def _visit_all(self, path: str, items: Iterable[tuple[object, object]], depth: int) -> None:
        for name, value in items:
            if not _is_scratch(name) or isinstance(value, (torch.nn.Parameter, torch.nn.Module)):
                self._visit(f"{path}.{name}" if path else str(name), value, depth)

    def _visit_module(self, path: str, module: torch.nn.Module) -> None:
        kind: Any = type(module)
        attributes = {name: value for name, value in vars(module).items() if name not in _MODULE_INTERNALS}
        self._code[f"the class of {path or 'the model'}"] = (
            kind,
            [getattr(kind, name) for name in _compute_methods(kind)],
        )
        self._code[f"the hooks of {path or 'the model'}"] = [*module._forward_pre_hooks, *module._forward_hooks]
        weights = [each for name, each in module._parameters.items() if "weight" in name and each is not None]
        if any(each.is_cpu and not each.numel() for each in weights):
            self.has_hidden_weights = True
        else:
            attributes.pop("cpu_linear", None)  # A tied head gets this with its first logits, and has no part in KV.
        self._visit_all(path, (module._parameters | module._buffers | module._modules | attributes).items(), depth=0)

    def _visit_tensor(self, path: str, tensor: torch.Tensor) -> None:
        if hasattr(tensor, "__tensor_flatten__"):  # A subclass that is made of plain tensors.
            self._visit_all(path, ((name, getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]), depth=0)
        elif tensor.is_meta:
            self._values[path] = "not in memory"
        else:
            self._tensors[path] = tensor

    def _read_tensors(self) -> None:
        tensors = self._tensors
        self._tensors = {}
        views = {}
        for path, tensor in tensors.items():
            if tensor.layout != torch.strided or tensor.is_quantized or (tensor.numel() and not tensor.data_ptr()):
                raise UnsupportedError(f"the tensor {path} cannot be read")
            if any(tensor.data_ptr() in addresses for addresses in self._kv_caches):
                continue
            views[path] = tensor.device, tensor.data_ptr(), (tuple(tensor.shape), tensor.stride(), str(tensor.dtype))
            if tensor.numel() and not tensor.is_cpu:
                self._addresses[path] = tensor.data_ptr()
        distinct = {view: tensors[path] for path, view in views.items()}  # Tied weights are read once.
        digests = dict(zip(distinct, digest_tensors(distinct.values()), strict=True))
        self._values |= {path: (view[-1], digests[view]) for path, view in views.items()}

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new


def _differences(ours: Mapping[str, object], theirs: Mapping[str, object]) -> list[str]:
    return [path for path in {**theirs, **ours} if ours.get(path) != theirs.get(path)]


def _identify(function: Any) -> object:
    """A closure may hold a kernel's handle, which we must not keep alive. Other functions are known by their code."""
    if isinstance(function, functools.partial):
        return _identify(function.func)
    if inspect.ismethod(function):
        return function.__func__
    if inspect.isfunction(function):
        return weakref.ref(function) if function.__closure__ else function.__code__
    return getattr(function, "__qualname__", type(function))


@functools.lru_cache(maxsize=4096)
def _is_scratch(name: object) -> bool:
    return isinstance(name, str) and bool(_SCRATCH.search(name))


@functools.cache
def _compute_methods(kind: type) -> list[str]:
    names = [name for name in dir(kind) if "forward" in name or "apply" in name]
    return [name for name in names if inspect.isfunction(inspect.getattr_static(kind, name, None))]
