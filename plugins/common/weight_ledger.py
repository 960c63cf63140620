"""Names a model's weights while they change: a base, and the last tensor that was loaded under each name.

The names that a model's `load_weights` returns do not tell whether a parameter is whole, so the ledger watches the
writes themselves. When in doubt it forgets all that it knew, and only a full update names the weights again.
"""

import bisect
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
import xxhash
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes

from .checksums import Checksums, TensorRef
from .tensor_digest import as_bytes, chunk_digests, to_host
from .writes import Region, Write, WriteWatcher, offset_bytes

PARTLY_WRITTEN = "an update wrote only a part of a layer"


class Loading(Protocol):
    """What the ledger must know of how a host loads a model."""

    def loadable(self) -> Iterable[TensorRef]:
        """Yield the tensors that a checkpoint must fill."""

    def num_bytes(self, tensor: torch.Tensor) -> int:
        """Return how much of a tensor a checkpoint fills."""

    def rebuild_of(self, module: torch.nn.Module) -> object | None:
        """Return a token for this rebuild, if the module is being rebuilt.

        Writes then go to stand-ins on the meta device. The host repeats them on new memory when it has them all.
        """

    def takes_plain_writes(self, module: torch.nn.Module) -> bool:
        """Return whether writing a checkpoint's tensor into the module is all that loading it does."""


class Tensors(NamedTuple):
    """The tensors on top of a base."""

    digest: str = ""  # Empty if there are none.
    written: int = 0  # A bit for each name, in sorted order, that reached this rank's parameters.
    is_whole: bool = False  # Nothing of the base is left.


@dataclass(eq=False)
class _Arrival:
    """One tensor that passed through `load_weights`."""

    name: str
    serial: int
    form: str = ""
    addresses: range = range(0)
    digest: torch.Tensor | bytes = b""
    is_written: bool = False


@dataclass
class _Rebuild:
    token: object
    seen: dict[tuple[TensorRef, Region], _Arrival] = field(default_factory=dict)
    waiting: list[_Arrival] = field(default_factory=list)  # By address. The host has yet to read them.


class WeightLedger:
    def __init__(self, loading: Loading, checksums: Checksums, base: str) -> None:
        self.base: str | None = base
        self.why_lost = ""
        self._loading = loading
        self._checksums = checksums
        self._canonical = _canonical_refs(loading.loadable())  # Tied parameters have several names.
        self._refs_by_storage: dict[StorageWeakRef, list[TensorRef]] = {}
        self._serials = itertools.count()
        self._arrivals: dict[str, _Arrival] = {}
        self._owners: dict[TensorRef, dict[Region, dict[str, _Arrival]]] = {}  # Who wrote each region.
        self._sizes: dict[TensorRef, int] = {}
        self._emptied: set[TensorRef] = set()  # Their bytes of the base are gone.
        self._rebuilds: dict[torch.nn.Module, _Rebuild] = {}
        self._must_agree: list[tuple[_Arrival, _Arrival]] = []
        self._doubt: str | None = None
        self._since = 0  # The serial at which the present update began.
        # Of the present session.
        self._is_in_session = False
        self._wants_digests = True
        self._needs_processing = False
        self._rebuilt: set[TensorRef] = set()
        self._finished: set[torch.nn.Module] = set()  # Rebuilt, and the end of the session does not change them.
        # Of the present call to `load_weights`.
        self._call: list[_Arrival] = []
        self._num_explained = 0
        self._is_loading = False
        self._has_indexed = False

    def lose(self, reason: str) -> None:
        """Forget what the weights are. `reason` is a clause that says why."""
        if self._is_in_session:
            self.doubt(reason)
        self.reset(None)
        self.why_lost = reason

    def reset(self, base: str | None) -> None:
        """Take the weights, as they are now, for a new base."""
        if base is None:
            self._checksums.clear()
        self.base = base
        self._arrivals.clear()
        self._owners.clear()
        self._emptied.clear()
        self._must_agree.clear()

    def doubt(self, reason: str) -> None:
        """Lose the weights when the present session or call ends."""
        self._doubt = self._doubt or reason

    # A session is an update that the host ends by processing what was loaded.

    def begin_session(self, *, wants_digests: bool = True) -> None:
        self._end_doubt()
        self._is_in_session = True
        self._wants_digests = wants_digests
        self._needs_processing = False
        self._rebuilt.clear()
        self._finished.clear()
        self._since = next(self._serials)

    def end_session(self) -> bool:
        """Return whether the session replaced all weights."""
        is_whole = False
        was_in_session = self._is_in_session
        self._is_in_session = False
        self._wants_digests = True
        with self._doubting_errors():
            is_whole = was_in_session and not self._doubt and self._drop_history_if_whole()
            if is_whole:
                self._checksums.clear(keep=self._finished)
            elif self._needs_processing:
                self.doubt("an update in place left out weights that the engine processes after loading")
            _synchronize()
            self._checksums.adopt()
        is_whole = is_whole and not self._doubt
        self._end_doubt()
        return is_whole

    @property
    def is_in_session(self) -> bool:
        return self._is_in_session

    def load(self, load_weights: Callable[[Iterable[Any]], Any], weights: Iterable[Any]) -> Any:
        """Call a model's `load_weights`, and note what it takes and writes. No fault of ours reaches the caller."""
        if self._is_loading:
            return load_weights(weights)
        if torch.Tensor.copy_ is not torch._C.TensorBase.copy_:
            self.doubt("it took a sparse patch")
        self._is_loading = True
        self._has_indexed = False
        self._num_explained = 0
        try:
            with self._doubting_errors():
                if not self._refs_by_storage:
                    self._index_storages()
            with WriteWatcher(self._on_write):
                return load_weights(self._passing(weights))
        except BaseException:
            self.doubt("an update failed halfway")
            raise
        finally:
            self._is_loading = False
            with self._doubting_errors():
                self._end_call()
            self._call = []
            if not self._is_in_session:
                self._end_doubt()

    def settle(self) -> Tensors | None:
        """Return what lies on top of the base, or None if the weights have no name. This waits for the device."""
        _synchronize()
        self._refs_by_storage.clear()
        self._drop_history_if_whole()
        self._since = next(self._serials)
        self._check_agreement()
        whole = {ref for ref in self._owners if self._is_covered(ref, since=0)}
        is_whole = whole >= set(self._canonical.values())
        if not is_whole and self.base is None:
            return None
        if not self._emptied <= whole:
            self.lose(PARTLY_WRITTEN)
            return None
        arrivals = [self._arrivals[name] for name in sorted(self._arrivals)]
        listing = repr([(each.name, each.form, each.digest) for each in arrivals])
        written = int("0" + "".join("01"[each.is_written] for each in arrivals), 2)
        return Tensors(xxhash.xxh3_128_hexdigest(listing.encode()) if arrivals else "", written, is_whole)

    # While `load_weights` runs.

    def _passing(self, weights: Iterable[Any]) -> Iterator[Any]:
        remaining = iter(weights)
        while True:
            with _disable_current_modes():
                item = next(remaining, None)
                if item is None:
                    return
                with self._doubting_errors():
                    self._arrive(*item)
            yield item

    def _arrive(self, name: str, tensor: torch.Tensor) -> None:
        arrival = _Arrival(name, next(self._serials))
        self._call.append(arrival)
        if tensor.is_meta or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            self.doubt("it loaded a tensor that has no plain bytes")
            return
        arrival.addresses = _addresses(tensor)
        if self._wants_digests and not self._doubt:
            arrival.form = f"{tensor.dtype} {list(tensor.shape)}"
            arrival.digest = chunk_digests(as_bytes(tensor.contiguous()))
            self._note_reused_memory(arrival)

    def _note_reused_memory(self, arrival: _Arrival) -> None:
        """A caller that refills one buffer overwrites the tensors that a rebuild has yet to read."""
        for rebuild in self._rebuilds.values():
            after = bisect.bisect_left(rebuild.waiting, arrival.addresses.stop, key=_first_address)
            if after and rebuild.waiting[after - 1].addresses.stop > arrival.addresses.start:
                self._must_agree.append((rebuild.waiting[after - 1], arrival))

    def _on_write(self, write: Write) -> Callable[[], None] | None:
        with self._doubting_errors():
            ref = self._find(write.target)
            if ref:
                return self._note_write(ref, write)
        return None

    def _note_write(self, ref: TensorRef, write: Write) -> Callable[[], None] | None:
        token = self._loading.rebuild_of(ref.module)
        if token is not None and not any(each.is_meta for each in _own_tensors(ref.module).values()):
            # The host repeats the writes that we have seen, and stores the results.
            if ref.module in self._rebuilds:
                self._rebuilds[ref.module].waiting.clear()
            return None
        if not self._call:
            self.doubt("its loader wrote weights that it was not given")
            return None
        tensor = ref.tensor
        region = Region.of(write.target, offset_bytes(tensor))
        canonical = self._canonical[ref]
        source = self._source_of(write)
        arrival = source or self._call[-1]
        if token is not None:
            self._note_rebuild(ref, token, region, arrival, is_held=source is not None)
        owners = self._owners.setdefault(canonical, {}).setdefault(region, {})
        if not write.replaces and owners.get(arrival.name) is not arrival:
            self.doubt("its loader changed weights instead of replacing them")
        is_repeated = owners.get(arrival.name) is not arrival
        owners[arrival.name] = arrival
        self._sizes[canonical] = self._loading.num_bytes(tensor)
        if token is not None:
            self._checksums.forget(canonical)
            return None
        is_plain = self._loading.takes_plain_writes(ref.module)
        if self._is_in_session:
            if is_repeated and canonical in self._rebuilt:
                self.doubt("an update sent a tensor twice")
            self._needs_processing |= not is_plain
            self._emptied.add(canonical)
            self._checksums.forget(canonical)
            return None
        if not is_plain:
            self.doubt("`load_weights` alone does not update what the engine derives from these weights")
            return None
        span = range(region.start, region.stop)
        self._checksums.before_write(canonical, span, is_dense=region.is_dense)

        def after_write() -> None:
            with self._doubting_errors():
                self._checksums.after_write(canonical, span)

        return after_write

    def _note_rebuild(self, ref: TensorRef, token: object, region: Region, arrival: _Arrival, *, is_held: bool) -> None:
        rebuild = self._rebuilds.get(ref.module)
        if rebuild is None or rebuild.token is not token:
            rebuild = _Rebuild(token)
            self._rebuilds[ref.module] = rebuild
            self._empty(ref.module)
        # The host counts elements, so a repeat makes it finish the layer early.
        if rebuild.seen.setdefault((ref, region), arrival) is not arrival:
            self.doubt("an update sent a tensor twice")
        if is_held:
            bisect.insort(rebuild.waiting, arrival, key=_first_address)

    def _empty(self, module: torch.nn.Module) -> None:
        """A rebuild starts from new memory, and replaces what the host derives from it too."""
        for name, tensor in _own_tensors(module).items():
            ref = TensorRef(module, name)
            if ref in self._canonical and tensor.is_meta:
                self._emptied.add(self._canonical[ref])
                self._rebuilt.add(self._canonical[ref])
                self._owners.pop(ref, None)
            if tensor.is_meta:
                self._checksums.forget(ref)
                self._checksums.forget(self._canonical.get(ref, ref))

    def _source_of(self, write: Write) -> _Arrival | None:
        """Return the tensor of which a write copies a part. Mark as written those that it may come from."""
        if write.source is not None and not write.source.is_meta:
            address = write.source.data_ptr()
            for arrival in reversed(self._call):
                if address in arrival.addresses:
                    arrival.is_written = True
                    if arrival is self._call[-1]:
                        self._num_explained = len(self._call)
                    return arrival
        for arrival in self._call[self._num_explained :]:  # A loader may join several.
            arrival.is_written = True
        self._num_explained = len(self._call)
        return None

    def _find(self, target: torch.Tensor) -> TensorRef | None:
        storage = _storage(target)
        if storage not in self._refs_by_storage and target.is_meta and not self._has_indexed:
            self._index_storages()
        refs = self._refs_by_storage.get(storage, []) if storage else []
        if len(refs) > 1:
            refs = [ref for ref in refs if 0 <= offset_bytes(target) - offset_bytes(ref.tensor) < ref.tensor.nbytes]
        return refs[0] if refs else None

    def _index_storages(self) -> None:
        self._has_indexed = True
        for ref in self._canonical:
            storage = _storage(getattr(ref.module, ref.name, None))
            if storage and ref not in self._refs_by_storage.setdefault(storage, []):
                self._refs_by_storage[storage].append(ref)

    def _end_call(self) -> None:
        for arrival in self._call:
            earlier = self._arrivals.get(arrival.name)
            if earlier and earlier.is_written and not arrival.is_written:
                self.doubt("its loader ignored a tensor")
            self._arrivals[arrival.name] = arrival
        rebuilt = self._drop_ended_rebuilds()
        if self._is_in_session:
            # Their checksums show a write between this call and the end of the session.
            rebuilt = [each for each in rebuilt if self._loading.takes_plain_writes(each) and not self._is_tied(each)]
            self._finished.update(rebuilt)
        self._checksums.adopt(rebuilt)

    def _is_tied(self, module: torch.nn.Module) -> bool:
        """Return whether one of the module's tensors is checked under another module's name."""
        refs = (TensorRef(module, name) for name in _own_tensors(module))
        return any(self._canonical.get(ref, ref).module is not module for ref in refs)

    # Afterwards.

    def _drop_ended_rebuilds(self) -> list[torch.nn.Module]:
        ended = [
            module for module, each in self._rebuilds.items() if self._loading.rebuild_of(module) is not each.token
        ]
        for module in ended:
            del self._rebuilds[module]
        return ended

    def _is_covered(self, ref: TensorRef, since: int) -> bool:
        owners = self._owners.get(ref, {})
        recent = [region for region, names in owners.items() if any(each.serial >= since for each in names.values())]
        is_full = bool(recent) and sum(region.num_bytes for region in recent) >= self._sizes[ref]
        return is_full and not _overlap(recent)

    def _drop_history_if_whole(self) -> bool:
        self._drop_ended_rebuilds()
        if not self._owners or not all(self._is_covered(ref, self._since) for ref in self._canonical.values()):
            return False
        self.base = None
        self.why_lost = PARTLY_WRITTEN  # Nothing else could take the name away without a reason of its own.
        self._arrivals = _recent(self._arrivals, self._since)
        for ref, owners in self._owners.items():
            recent = {region: _recent(names, self._since) for region, names in owners.items()}
            self._owners[ref] = {region: names for region, names in recent.items() if names}
        self._must_agree = [pair for pair in self._must_agree if pair[1].serial >= self._since]
        return True

    def _check_agreement(self) -> None:
        """Where two names lead to the same bytes, the weights would depend on their order."""
        pairs = self._must_agree
        self._must_agree = []
        for owners in self._owners.values():
            pairs += [pair for names in owners.values() for pair in itertools.pairwise(names.values())]
        arrivals = {*self._arrivals.values(), *itertools.chain(*pairs)}
        on_device = {each: each.digest for each in arrivals if isinstance(each.digest, torch.Tensor)}
        for arrival, chunks in zip(on_device, to_host(list(on_device.values())), strict=True):
            arrival.digest = xxhash.xxh3_128_digest(chunks)
        if any(one.digest != other.digest for one, other in pairs) or any(map(_overlap, self._owners.values())):
            self.lose("tensors of an update overwrote each other")

    def _end_doubt(self) -> None:
        self._is_in_session = False
        if self._doubt:
            self.lose(self._doubt)
        self._doubt = None

    @contextlib.contextmanager
    def _doubting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.doubt(f"an update could not be followed ({error!r})")


def _canonical_refs(refs: Iterable[TensorRef]) -> dict[TensorRef, TensorRef]:
    first: dict[object, TensorRef] = {}
    canonical = {}
    for ref in refs:
        tensor = getattr(ref.module, ref.name, None)
        canonical[ref] = ref if tensor is None else first.setdefault(id(tensor), ref)
    return canonical


def _own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: each for name, each in (module._parameters | module._buffers).items() if each is not None}


def _storage(tensor: torch.Tensor | None) -> StorageWeakRef | None:
    try:
        return None if tensor is None else StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]
    except (RuntimeError, ValueError):  # Not every kind of tensor has one.
        return None


def _addresses(tensor: torch.Tensor) -> range:
    return range(tensor.data_ptr(), tensor.data_ptr() + Region.of(tensor, offset_bytes(tensor)).stop)


def _first_address(arrival: _Arrival) -> int:
    return arrival.addresses.start


def _overlap(regions: Iterable[Region]) -> bool:
    return any(left.stop > right.start for left, right in itertools.pairwise(sorted(regions)))


def _recent(arrivals: dict[str, _Arrival], since: int) -> dict[str, _Arrival]:
    return {name: each for name, each in arrivals.items() if each.serial >= since}


def _synchronize() -> None:
    """Updates write on streams of their own."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
