# Prometheus rules for patched engines. See docs/monitoring.md.
#
# A counter with a cause appears when it first counts, and increase() misses that first
# step. So those rules also ask whether the counter is new.
groups:
  - name: stagewise
    rules:
      - alert: KVTransfersFail
        expr: >
          increase(vllm:nixl_failures_total[10m]) > 0
          or (vllm:nixl_failures_total > 0 unless vllm:nixl_failures_total offset 10m)
        labels: {severity: warning}
        annotations:
          summary: "KV transfers fail on {{ $labels.instance }} with the cause {{ $labels.cause }}."
          description: The engine's log names the peer. docs/faults.md gives each cause's cure.

      - alert: KVPeerIsStuck
        expr: vllm:nixl_stuck_peers > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A silent peer holds KV blocks of {{ $labels.instance }}."
          description: Resume the peer or end its processes. If its host has vanished, declare it dead as docs/faults.md shows.

      - alert: KVQuarantineLasts
        expr: vllm:nixl_quarantined_blocks > 0 unless vllm:nixl_stuck_peers > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps giving up on transfers."
          description: Their blocks stay out of the pool for a while. Look for a slow peer or link.

      - alert: KVLeasesExpire
        expr: increase(vllm:nixl_num_kv_expired_reqs_total[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Prefills on {{ $labels.instance }} keep expiring unread."
          description: Check that the router sends each decode leg, and that the decoders reach this engine.

      # A decoder is an engine with NIXL whose answers have several tokens.
      - alert: KVIsNotTransferred
        expr: >
          sum by (job, instance) (rate(vllm:prompt_tokens_by_source_total{source="external_kv_transfer"}[10m]))
          / sum by (job, instance) (rate(vllm:prompt_tokens_by_source_total{source!="local_cache_hit"}[10m])) < 0.25
          and sum by (job, instance) (rate(vllm:generation_tokens_total[10m]))
          > 2 * sum by (job, instance) (rate(vllm:request_success_total[10m]))
          and on (job, instance) vllm:nixl_num_kv_expired_reqs_total
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The decoder {{ $labels.instance }} receives only {{ $value | humanizePercentage }} of the KV that it needs."
          description: Its answers are right, but it computes the prompts itself. docs/front-ends.md says what each router needs.

      - alert: KVStoreFails
        expr: >
          increase(vllm:aibrix_errors_total[10m]) > 0
          or (vllm:aibrix_errors_total > 0 unless vllm:aibrix_errors_total offset 10m)
        labels: {severity: warning}
        annotations:
          summary: "The KV store fails for {{ $labels.instance }} with the cause {{ $labels.cause }}."
          description: The engine computes what it cannot load. See docs/store.md.

      - alert: KVStoreGivesNoHits
        expr: >
          sum by (job, model_name) (increase(vllm:aibrix_chunk_misses_total[1h])) > 1000
          unless sum by (job, model_name) (increase(vllm:aibrix_chunk_hits_total[1h])) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The KV store has had no hit for {{ $labels.model_name }} in an hour."
          description: Either no prompt repeats, or the engines cannot read what was stored.
