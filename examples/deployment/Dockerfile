# From the repository's root: docker build -f examples/deployment/Dockerfile -t vllm-mooncake-conn .
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0
FROM ${VLLM_IMAGE}
COPY pyproject.toml setup.cfg setup.py README.md LICENSE /tmp/source/
COPY mooncake_conn /tmp/source/mooncake_conn
COPY plugins /tmp/source/plugins
# Such as [s3,peer]. Leave out mooncake: vLLM's CUDA image has a client, and that extra would overwrite it.
ARG EXTRAS=""
RUN python3 -m pip install --no-cache-dir "/tmp/source${EXTRAS}" && rm -r /tmp/source
# pip succeeds also if the C kernel did not compile, and the image would then copy blocks slowly.
RUN python3 -c "from mooncake_conn.pool.segments import kernel; assert kernel.is_native, kernel.FIX"
