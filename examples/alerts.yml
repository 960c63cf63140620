# Example Prometheus alert rules for engines that use mooncake-conn. List this file under `rule_files`.
groups:
  - name: mooncake-conn
    rules:
      - alert: MooncakeConnHashesUnreproducible
        expr: vllm:mooncake_conn_unreproducible == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} shares no KV, because no other process can compute its block hashes."
          description: Use --prefix-caching-hash-algo sha256, or give every engine the same PYTHONHASHSEED.

      - alert: MooncakeConnNotSharing
        expr: vllm:mooncake_conn_sharing == 0 and vllm:mooncake_conn_unreproducible == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves without the cache."
          description: Its log says why, and so does `mooncake-conn doctor` on its host.

      # A rolling upgrade has replicas of two kinds for a while, so `for` should outlast one.
      - alert: MooncakeConnReplicasDrifted
        expr: vllm:mooncake_conn_mismatched_engines > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot share KV with {{ $value }} of its host's engines of the same model."
          description: The one with the highest count has drifted. `mooncake-conn doctor` on that host names the option.

      - alert: MooncakeConnNoHits
        expr: >
          increase(vllm:mooncake_conn_asked_tokens_total[1h]) > 1e6
          and increase(vllm:mooncake_conn_hit_tokens_total[1h]) == 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} has asked the pool for a million tokens in an hour, and got none."
          description: If its prompts share prefixes, run `mooncake-conn doctor` on its host.

      - alert: MooncakeConnPoolOverloaded
        expr: >
          vllm:mooncake_conn_pool_hit_rate{capacity_ratio="8"}
          - ignoring (capacity_ratio) vllm:mooncake_conn_pool_hit_rate{capacity_ratio="1"} >= 0.15
          and ignoring (capacity_ratio) rate(vllm:mooncake_conn_pool_evictions_total[15m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The pool of {{ $labels.instance }} loses {{ $value | humanizePercentage }} of the tokens for lack of room."
          description: "`mooncake-conn doctor` on its host names the size that would end this."

      - alert: MooncakeConnPoolLimited
        expr: vllm:mooncake_conn_pool_reachable_bytes < vllm:mooncake_conn_pool_capacity_bytes
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A limit on memory keeps the pool of {{ $labels.instance }} at {{ $value | humanize1024 }}B."
          description: The log of that engine, or of the pool's holder, names the limit.

      - alert: MooncakeConnBlocksDamaged
        expr: increase(vllm:mooncake_conn_failed_loads_total{reason=~"damaged|untrusted|error"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not load blocks ({{ $labels.reason }}), and recomputed them."
          description: Read its log, find what else writes to the pool, and run `mooncake-conn check`.

      - alert: MooncakeConnSavesSkipped
        expr: >
          rate(vllm:mooncake_conn_skipped_saves_total[15m])
          > ignoring (reason) group_left 0.25 * rate(vllm:mooncake_conn_saved_blocks_total[15m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} skips more than a fifth of its saves ({{ $labels.reason }})."
          description: If the reason is `full`, enlarge the tmpfs, or the pool with `mooncake-conn resize`.
