#!/usr/bin/env bash
# Starts two `vllm serve` replicas on one pool, sends the same prompt to both, and prints the tokens that each reused.
#
#   examples/two_replicas.sh [MODEL [ARGUMENTS FOR vllm serve...]]
#
# It needs vllm, python3 and curl on the PATH, and mooncake-conn installed beside vLLM. PORT_A and PORT_B set the ports.
set -euo pipefail

model=${1:-$(python3 "$(dirname "$0")/fetch_model.py")}
extra_arguments=("${@:2}")
ports=("${PORT_A:-8001}" "${PORT_B:-8002}")
pool=replicas-$$
logs=$(mktemp -d)
replicas=()

export VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
# Two CPU engines would otherwise bind their threads to the same cores.
export VLLM_CPU_OMP_THREADS_BIND=${VLLM_CPU_OMP_THREADS_BIND:-nobind} OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

clean_up() {
    kill "${replicas[@]}" 2>/dev/null || true
    wait
    rm -rf "$logs"
    python3 -c "import mooncake_conn; mooncake_conn.Pool('$pool').destroy()"
}
trap clean_up EXIT

# Only --kv-transfer-config is needed to share. The other flags keep the replicas small and report the reused tokens.
for port in "${ports[@]}"; do
    vllm serve "$model" --host 127.0.0.1 --port "$port" \
        --kv-transfer-config '{"kv_connector": "MooncakeShmConnector", "kv_role": "kv_both",
                               "kv_connector_extra_config": {"pool": "'"$pool"'", "capacity": "1GiB"}}' \
        --enable-prompt-tokens-details --enforce-eager --dtype float32 --max-model-len 2560 \
        --kv-cache-memory-bytes $((256 << 20)) --gpu-memory-utilization 0.1 \
        "${extra_arguments[@]}" >"$logs/$port" 2>&1 &
    replicas+=($!)
done

for i in 0 1; do
    echo "Waiting for the replica on port ${ports[i]} ..."
    # By its log, not by its port, where another program might be answering.
    until grep -q 'Application startup complete' "$logs/${ports[i]}"; do
        if ! kill -0 "${replicas[i]}" 2>/dev/null; then
            tail -n 30 "$logs/${ports[i]}" >&2
            echo "The replica on port ${ports[i]} did not start. The end of its log is above." >&2
            exit 1
        fi
        sleep 1
    done
done

prompt=$(printf 'Day %d. Fog until noon. ' {1..60})
for port in "${ports[@]}"; do
    reply=$(curl --silent --show-error --fail --noproxy '*' --retry 3 --retry-connrefused \
        "http://127.0.0.1:$port/v1/completions" --header 'Content-Type: application/json' \
        --data '{"prompt": "'"$prompt"'", "max_tokens": 8, "temperature": 0}')
    python3 -c '
import json, sys
usage = json.load(sys.stdin)["usage"]
cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
print("Port", sys.argv[1], "reused", cached, "of", usage["prompt_tokens"], "prompt tokens.")' "$port" <<<"$reply"
done
