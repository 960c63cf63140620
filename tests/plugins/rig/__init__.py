"""An in-process vLLM engine whose forward pass is a stand-in that checks every KV byte it reads.

vLLM's own code runs the engine core, the scheduler, the cache allocation and each call to a connector.

    options    what a test can choose, and the model shapes
    engine     what a test drives
    worker     the executor and its ranks
    forward    the stand-in forward pass
    sequence   what a request's tokens and KV must be
    model      the checkpoint and the engine's configuration
    versions   all that differs between vLLM's releases
"""

import os
from unittest import mock

from tests.conftest import require_module

require_module("vllm")

# The official wheel finds no platform without a GPU. vLLM keeps its first answer, so the variable can go again.
with mock.patch.dict(os.environ, VLLM_TARGET_DEVICE="cpu"):
    from vllm.platforms import current_platform  # noqa: F401

from tests.plugins.rig.engine import Engine, Result, multi_connector, prompt  # noqa: E402
from tests.plugins.rig.forward import WrongKVError  # noqa: E402
from tests.plugins.rig.options import LAYOUTS, SHAPES, Layer, Options  # noqa: E402
from tests.plugins.rig.sequence import Media  # noqa: E402
from tests.plugins.rig.versions import HASHES_LOOKAHEAD, RELEASE  # noqa: E402

__all__ = [
    "HASHES_LOOKAHEAD",
    "LAYOUTS",
    "RELEASE",
    "SHAPES",
    "Engine",
    "Layer",
    "Media",
    "Options",
    "Result",
    "WrongKVError",
    "multi_connector",
    "prompt",
]
