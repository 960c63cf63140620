"""Workers with a model that vLLM's own code can reload, and KV that follows from what that model really holds."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.inplace import reload_weights

from tests.plugins.rig import model as rig_model
from tests.plugins.rig import worker as rig_worker
from tests.plugins.rig.forward import AttentionCache, WrongKVError
from tests.plugins.rig.sequence import digest

NAMES = ("q", "k", "v", "bias", "norm")
MIXED = 1  # Marks KV that rests on KV of other weights.


def tensors(version, names=NAMES):
    """The checkpoint that an engine with the option `weights=version` starts on."""
    whole = _split(np.random.default_rng(version).random(256, np.float32))
    return [(name, whole[name]) for name in names]


def write_checkpoint(folder, version, names=NAMES):
    folder.mkdir(exist_ok=True)
    save_file(dict(tensors(version, names)), folder / "model.safetensors")
    return str(folder)


def _split(numbers):
    parts = torch.from_numpy(numbers[:160]).view(5, 4, 8)
    return {name: part.clone() for name, part in zip(NAMES, parts, strict=True)}


class Fused(torch.nn.Module):
    """Three tensors of the checkpoint in one parameter, of whose rows each rank has its share."""

    def __init__(self, rank, num_ranks):
        super().__init__()
        self.num_rows = 4 // num_ranks
        self.first_row = rank * self.num_rows
        self.weight = torch.nn.Parameter(torch.zeros(3 * self.num_rows, 8), requires_grad=False)
        self.weight.weight_loader = self.load_shard
        self.bias = torch.nn.Parameter(torch.zeros(4, 8), requires_grad=False)

    def load_shard(self, param, loaded_weight, shard):
        rows = loaded_weight.narrow(0, self.first_row, self.num_rows)
        param.data.narrow(0, shard * self.num_rows, self.num_rows).copy_(rows)


class Model(torch.nn.Module):
    def __init__(self, rank, num_ranks):
        super().__init__()
        self.fused = Fused(rank, num_ranks)
        self.norm = torch.nn.Module()
        self.norm.weight = torch.nn.Parameter(torch.zeros(4, 8), requires_grad=False)

    def load_weights(self, weights):
        for name, tensor in weights:
            if name in ("q", "k", "v"):
                self.fused.weight.weight_loader(self.fused.weight, tensor, "qkv".index(name))
            else:
                parameter = {"bias": self.fused.bias, "norm": self.norm.weight}[name]
                getattr(parameter, "weight_loader", _copy)(parameter, tensor)


def _copy(param, loaded_weight):
    param.data.copy_(loaded_weight)


class WeighedCache(AttentionCache):
    """Adds a mark of the weights to each word. vLLM itself may read KV of old weights, unless `is_strict`."""

    def write(self, chunk, lookahead=0):
        request, worker = chunk.request, self.worker
        found = self.words[self.slots(request, 0, chunk.start)] - self.contents(chunk.sequence, 0, chunk.start)
        marks = set(np.unique(found).tolist())
        mark = worker.mark()
        if not marks <= ({mark} if worker.is_strict else {MIXED, *Worker.all_marks}):
            raise WrongKVError(f"Request {request.request_id} read KV of other weights.")
        super().write(chunk, lookahead)
        self.words[self.slots(request, chunk.start, chunk.kept)] += np.uint64(mark if marks <= {mark} else MIXED)

    def read(self, chunk):
        """It was checked before the write."""


class Worker(rig_worker.Worker):
    all_marks = set()  # noqa: RUF012

    def __init__(self, config, options, rank, sequences):
        super().__init__(config, options, rank, sequences)
        self.model = Model(self.tp_rank, options.tp)
        reload.record_metadata_for_reloading(self.model)
        self.model.load_weights(load_file(Path(config.model_config.model) / "model.safetensors").items())
        if config.load_config.load_format == "dummy":
            self.discard_weights()
        self.is_strict = True
        self.ranks = [self]

    def allocate(self, cache_config):
        super().allocate(cache_config)
        for cache in self.caches:
            cache.__class__, cache.worker = WeighedCache, self

    def mark(self):
        """A digest of what all ranks hold, which does not depend on how many they are."""
        models = [each.model for each in self.ranks]
        mark = MIXED
        if not any(parameter.is_meta for model in models for parameter in model.parameters()):
            fused = torch.cat([model.fused.weight.view(3, -1, 8) for model in models], dim=1)
            others = {repr((model.fused.bias.tolist(), model.norm.weight.tolist())) for model in models}
            mark = digest(fused.tolist(), sorted(others))
        self.all_marks.add(mark)
        return mark

    def discard_weights(self):
        for parameter in self.model.parameters():
            parameter.data.normal_()

    def sleep(self, level=1):
        if level == 2:
            self.discard_weights()

    def reload_weights(self, weights_iterator=None, weights_path=None, is_checkpoint_format=True):
        with self.as_rank():
            reload_weights(self.config, self.model, weights_iterator, weights_path, is_checkpoint_format)

    def start_weight_update(self):
        reload.initialize_layerwise_reload(self.model)

    def update_weights(self, update_info):
        self.model.load_weights(update_info[self.rank] if isinstance(update_info, dict) else update_info)

    def finish_weight_update(self):
        reload.finalize_layerwise_reload(self.model, self.config.model_config)

    def load_weights(self, weights):
        """What a worker extension does."""
        self.model.load_weights(weights)


def install(monkeypatch):
    """Gives these workers to the engines that are made from now on."""
    monkeypatch.setattr(rig_worker, "Worker", Worker)
    monkeypatch.setattr(rig_model, "save_file", lambda whole, path: save_file(_split(whole["weight"]), path))
