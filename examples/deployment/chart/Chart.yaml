apiVersion: v2
name: mooncake-conn
description: A KV cache that the vLLM or SGLang pods of each node share
version: 0.2.0
