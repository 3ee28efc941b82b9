# Prometheus alert rules, for a scrape job named hornbeam.
groups:
  - name: hornbeam
    rules:
      - alert: HornbeamDown
        # The engine's gauges appear once its model has loaded.
        expr: absent(hornbeam_cache_tokens{job="hornbeam",pod!~"hornbeam-writer-.*"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No replica with a loaded model can be scraped.
          description: Read the server's log. If it is serving, check the scrape's API key.

      - alert: HornbeamStalled
        expr: hornbeam_requests_running > 0 and rate(hornbeam_forward_passes_total[2m]) == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has running requests but finishes no step."
          description: A plugin or the device hangs. Restart the replica.

      - alert: HornbeamStaleCatalogs
        expr: hornbeam_catalog_stale_seconds > 600
        labels:
          severity: critical
        annotations:
          summary: "The catalogs of {{ $labels.instance }} do not match their folder."
          description: The mount is lost, a catalog is damaged, or it waits for a reload. See its log.

      - alert: HornbeamReloadFailed
        expr: increase(hornbeam_failed_reloads_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has refused a new release, and serves the old one."
          description: Its log has the reason.

      - alert: HornbeamFailingRequests
        # By code, not by status: a stream that fails has already sent its 200.
        expr: |
          sum(rate(hornbeam_errors_total{code=~"internal_error|plugin_error|storage_error|unavailable|timeout"}[5m]))
            / sum(rate(hornbeam_responses_total[5m])) > 0.02
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail on the server's side."
          description: The dashboard's panel of errors shows the code.

      - alert: HornbeamRefusingRequests
        expr: sum(rate(hornbeam_errors_total{code="queue_full"}[2m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The queue is full and requests get 429.
          description: Add replicas. Raise --max-queue only if clients can wait longer.

      - alert: HornbeamSlowQueue
        expr: histogram_quantile(0.95, sum by (le) (rate(hornbeam_queue_seconds_bucket[5m]))) > 5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: One request in twenty waits more than 5 s for its first step.
          description: Add replicas.

      - alert: HornbeamCacheTooSmall
        expr: |
          rate(hornbeam_preemptions_total[5m]) > 0.1 * rate(hornbeam_request_seconds_count[5m])
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} preempts more than once in ten requests."
          description: Preempted work is computed again. Raise --cache-tokens or add replicas.
