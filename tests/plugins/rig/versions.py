"""All that the rig does differently from one release of vLLM to the next."""

import contextlib
from unittest import mock

import vllm
from vllm.forward_context import set_forward_context
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import get_kv_connector

RELEASE = int(vllm.__version__.split(".")[1])
HASHES_LOOKAHEAD = RELEASE >= 35  # whether, beside a connector, a block hash covers a drafter's next token
HAS_V1_RUNNER = RELEASE < 34


def attention_cache(window, chunk, is_mla, is_draft, **fields):
    """What an attention layer tells the engine core about its cache."""
    if RELEASE < 35:
        if window:
            return specs.SlidingWindowSpec(sliding_window=window, **fields)
        if chunk:
            return specs.ChunkedLocalAttentionSpec(attention_chunk_size=chunk, **fields)
        return (specs.MLAAttentionSpec if is_mla else specs.FullAttentionSpec)(**fields)
    spec = (specs.MLAAttentionSpec if is_mla else specs.AttentionSpec)(**fields)
    if window:
        return managers.SlidingWindowManager.layer_config(spec, sliding_window=window)
    if chunk:
        return managers.ChunkedLocalAttentionManager.layer_config(spec, attention_chunk_size=chunk)
    return specs.KVCacheLayerConfig(managers.FullAttentionManager.config(), spec, is_draft=is_draft)


def ring_cache(**fields):
    """One block for each request, with the tokens that are yet to be compressed."""
    if RELEASE < 35:
        return specs.CircularBufferSpec(**fields)
    return managers.CircularBufferManager.layer_config(specs.AttentionSpec(**fields))


def replay_cache(window, **fields):
    """A sliding window that vLLM computes again after a hit."""
    if RELEASE < 35:
        return specs.SlidingWindowMLASpec(sliding_window=window, bounded_replay=True, **fields)
    spec = specs.AttentionSpec(**fields)
    return managers.SlidingWindowManager.layer_config(spec, sliding_window=window, bounded_replay=True)


def recurrent_cache(config, chunk_alignment, **fields):
    cache, spare = config.cache_config, config.num_speculative_tokens
    if RELEASE < 35:
        return specs.MambaSpec(mamba_cache_mode=cache.mamba_cache_mode, num_speculative_blocks=spare, **fields)
    options = {"enable_prefix_caching": cache.enable_prefix_caching, "num_speculative_blocks": spare}
    if chunk_alignment > 1:
        options |= {"prefill_chunk_alignment": chunk_alignment, "num_prefill_checkpoint_blocks": 1}
    return managers.MambaManager.layer_config(specs.MambaSpec(**fields), **options)


def block_size_of(group):
    return group.kv_cache_spec.block_size if RELEASE < 35 else group.block_size


def resumed_requests(cached_requests):
    """Only the V1 runner is sent preempted requests as known ones."""
    return cached_requests.resumed_req_ids if HAS_V1_RUNNER else ()


def runner_choice(legacy):
    """Lets vLLM choose its model runner as it would on a GPU."""
    return mock.patch("vllm.config.vllm.HAS_TRITON", not legacy) if HAS_V1_RUNNER else contextlib.nullcontext()


def connector_hooks(config, cache_config, kv_caches):
    if RELEASE < 36:
        return get_kv_connector(config, kv_caches)
    return get_kv_connector(config, cache_config, kv_caches, None)


def step_function(config):
    """The order in which the model runner calls the connector and the parts of a forward pass."""
    if HAS_V1_RUNNER and not config.use_v2_model_runner:
        return _step_v1_runner
    return _step_0_32 if RELEASE == 32 else _step


def _step(worker, step):
    if RELEASE >= 36:
        worker.hooks.handle_preemptions(step)
    hooks, batch = worker.hooks, worker.prepare(step)
    if not batch.chunks:
        return hooks.no_forward(step)
    hooks.pre_forward(step)
    output = batch.forward()
    hooks.finish_forward()
    take_results = RELEASE >= 35 and hooks.transfer_results_taker()
    output.kv_connector_output = hooks.post_forward(step.finished_req_ids, defer_finalize=worker.has_drafter)
    batch.draft()
    if worker.has_drafter:
        hooks.finalize_step()
    if take_results:
        take_results(output)
    return output


def _step_0_32(worker, step):
    hooks, batch = worker.hooks, worker.prepare(step)
    if not batch.chunks:
        return hooks.no_forward(step)
    hooks.pre_forward(step)
    output = batch.forward()
    hooks.finish_forward()
    batch.draft()
    output.kv_connector_output = hooks.post_forward(step.finished_req_ids)
    return output


def _step_v1_runner(worker, step):
    from vllm.v1.worker.kv_connector_model_runner_mixin import KVConnectorModelRunnerMixin  # gone in 0.34

    hooks = KVConnectorModelRunnerMixin

    if worker.connector:
        worker.connector.handle_preemptions(step.kv_connector_metadata)
    batch = worker.prepare(step)
    defer = bool(batch.chunks and worker.config.speculative_config)
    with worker.as_transfer_group():
        with set_forward_context(None, worker.config), hooks.maybe_get_kv_connector_output(step, defer) as transfers:
            output = batch.forward() if batch.chunks else None
            if not defer:
                batch.draft()
        if defer:
            batch.draft()
            hooks.finalize_kv_connector()
    if output is None:
        return ModelRunnerOutput.with_kv_conn_output_only(transfers)
    output.kv_connector_output = transfers
    return output


def runner_output(sampled):
    index = {"req_id_to_index": {request_id: i for i, request_id in enumerate(sampled)}} if HAS_V1_RUNNER else {}
    return ModelRunnerOutput(req_ids=list(sampled), sampled_token_ids=list(sampled.values()), **index)
