"""Two SGLang engines, one after the other, answer the same prompt. The second takes its KV from the first.

    python examples/sglang_replicas.py MODEL ['{"more": "arguments for sglang.Engine"}']

It needs SGLang 1.0, with mooncake-conn installed beside it. examples/demo.py does the same on vLLM.
"""

import json
import os
import sys

import sglang

import mooncake_conn

PROMPT = "".join(f"Day {day}. Fog until noon. " for day in range(1, 41))


def main(model, more_arguments="{}"):
    pool = f"replicas-{os.getpid()}"
    arguments = {
        "model_path": model,
        "radix_cache_backend": "mooncake-conn",  # Only this is needed to share.
        "unified_cache_external_linker_config": {"linker_extra_config": {"pool": pool, "capacity": "1GiB"}},
        **json.loads(more_arguments),
    }
    try:
        for name in ("first", "second"):
            engine = sglang.Engine(**arguments)
            try:
                usage = engine.generate(PROMPT, {"temperature": 0, "max_new_tokens": 8})["meta_info"]
            finally:
                engine.shutdown()
            print(f"The {name} engine reused {usage['cached_tokens']} of {usage['prompt_tokens']} prompt tokens.")
    finally:
        mooncake_conn.Pool(pool).destroy()


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
