"""A second engine's first token on a hit of 16k tokens, with each connector: python -m tests.benchmarks.long_prompt

As `peers`, but with a model of much KV and little compute, so that the load is most of the time, as it is on a GPU.
"""

import functools
import sys
import tempfile

from tests.benchmarks import peers
from tests.engine.models import make_model

NUM_TOKENS = 16_384
MAX_LENGTH = NUM_TOKENS + 64
NUM_LAYERS = 12
# 24 KiB of KV for each token. All layers but one attend to a short window only, which takes little time.
CONFIG = {
    "num_hidden_layers": NUM_LAYERS,
    "layer_types": ["sliding_attention"] * (NUM_LAYERS - 1) + ["full_attention"],
    "num_key_value_heads": 4,
    "head_dim": 64,
    "max_position_embeddings": MAX_LENGTH,
}
ENGINE_OPTIONS = {
    # vLLM then keeps every layer's KV whole, and every connector loads all of it.
    "disable_hybrid_kv_cache_manager": True,
    "max_model_len": MAX_LENGTH,
    "kv_cache_memory_bytes": 416 << 20,
}


def main(arguments=()):
    options = peers.parse_arguments(arguments, __doc__, tokens=NUM_TOKENS, tail=1, repeats=5)
    with tempfile.TemporaryDirectory() as folder:
        get_model = functools.partial(make_model, folder, "gemma2", **CONFIG)
        peers.compare("long_prompt", get_model, options, ENGINE_OPTIONS, cases=[peers.OFF_BOUNDARY], target=">= 1.5")


if __name__ == "__main__":
    main(sys.argv[1:])
