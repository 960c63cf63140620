#!/usr/bin/env bash
# Starts a prefill engine and a decoder on one pool behind vllm-router, sends one prompt, and prints what the decoder
# loaded and what it had to compute again.
#
#   examples/prefill_decode.sh [MODEL [ARGUMENTS FOR vllm serve...]]
#
# It needs vllm, vllm-router, python3 and curl on the PATH, and mooncake-conn installed beside vLLM.
# PREFILL_PORT, DECODE_PORT, ROUTER_PORT and ROUTER_METRICS_PORT set the ports.
set -euo pipefail

model=${1:-$(python3 "$(dirname "$0")/fetch_model.py")}
extra_arguments=("${@:2}")
prefill_port=${PREFILL_PORT:-8001}
decode_port=${DECODE_PORT:-8002}
router_port=${ROUTER_PORT:-8000}
pool=handoff-$$
logs=$(mktemp -d)
declare -A processes

export VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
# Two CPU engines would otherwise bind their threads to the same cores.
export VLLM_CPU_OMP_THREADS_BIND=${VLLM_CPU_OMP_THREADS_BIND:-nobind} OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

clean_up() {
    kill "${processes[@]}" 2>/dev/null || true
    wait
    rm -rf "$logs"
    python3 -c "import mooncake_conn; mooncake_conn.Pool('$pool').destroy()"
}
trap clean_up EXIT

fetch() {
    curl --silent --show-error --fail --noproxy '*' "$@"
}

# Only --kv-transfer-config is needed. The other flags keep the engines small.
start_engine() {
    local role=$1 port=$2
    vllm serve "$model" --host 127.0.0.1 --port "$port" \
        --kv-transfer-config '{"kv_connector": "MooncakeShmConnector", "kv_role": "'"$role"'",
                               "kv_connector_extra_config": {"pool": "'"$pool"'", "capacity": "1GiB"}}' \
        --enforce-eager --dtype float32 --max-model-len 2560 \
        --kv-cache-memory-bytes $((256 << 20)) --gpu-memory-utilization 0.1 \
        "${extra_arguments[@]}" >"$logs/$role" 2>&1 &
    processes[$role]=$!
}

# By its log, not by its port, where another program might be answering.
wait_for() {
    local name=$1 line=$2
    echo "Waiting for the $name ..."
    until grep -qs "$line" "$logs/$name"; do
        if ! kill -0 "${processes[$name]}" 2>/dev/null; then
            tail -n 30 "$logs/$name" >&2
            echo "The $name did not start. The end of its log is above." >&2
            exit 1
        fi
        sleep 0.5
    done
}

start_engine kv_producer "$prefill_port"
start_engine kv_consumer "$decode_port"
wait_for kv_producer 'Application startup complete'
wait_for kv_consumer 'Application startup complete'

vllm-router --host 127.0.0.1 --port "$router_port" --vllm-pd-disaggregation \
    --prefill "http://127.0.0.1:$prefill_port" --decode "http://127.0.0.1:$decode_port" \
    --prometheus-host 127.0.0.1 --prometheus-port "${ROUTER_METRICS_PORT:-29000}" \
    --worker-startup-check-interval 1 >"$logs/router" 2>&1 &
processes[router]=$!
wait_for router 'Starting server on'

prompt=$(printf 'Day %d. Fog until noon. ' {1..60})
fetch --retry 3 --retry-connrefused "http://127.0.0.1:$router_port/v1/completions" \
    --header 'Content-Type: application/json' \
    --data '{"model": "'"$model"'", "prompt": "'"$prompt"'", "max_tokens": 8, "temperature": 0}' |
    python3 -c '
import json, sys
reply = json.load(sys.stdin)
print("The prompt has", reply["usage"]["prompt_tokens"], "tokens. Answer:", ascii(reply["choices"][0]["text"]))'

echo "The decoder's counters:"
fetch "http://127.0.0.1:$decode_port/metrics" |
    sed -nE 's/^vllm:mooncake_conn_(handoffs|hit_tokens|handoff_recomputed_tokens)_total\{.*\} ([0-9]+).*/    \1 \2/p'
