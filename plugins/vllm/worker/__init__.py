"""The connector's half in each of vLLM's workers."""
