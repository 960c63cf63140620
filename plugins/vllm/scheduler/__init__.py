"""The connector's half in vLLM's scheduler process."""
