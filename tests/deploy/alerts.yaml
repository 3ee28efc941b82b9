# promtool test rules tests/deploy/alerts.yaml
rule_files:
  - ../../deploy/monitoring/alerts.yaml

tests:
  - name: A busy, healthy replica raises nothing
    interval: 1m
    input_series:
      - {series: 'hornbeam_cache_tokens{job="hornbeam"}', values: 4096x20}
      - {series: hornbeam_requests_running, values: 8x20}
      - {series: hornbeam_catalog_stale_seconds, values: 0.3x5 60+60x8 0.3x5} # a rollout
      - {series: hornbeam_failed_reloads_total, values: 2x20}
      - {series: hornbeam_forward_passes_total, values: 0+900x20}
      - {series: 'hornbeam_responses_total{status="200"}', values: 0+100x20}
      - {series: 'hornbeam_errors_total{code="invalid_request"}', values: 0+30x20}
      - {series: 'hornbeam_errors_total{code="timeout"}', values: 0+1x20}
      - {series: 'hornbeam_errors_total{code="queue_full"}', values: 0x9 50x10} # one burst
      - {series: 'hornbeam_queue_seconds_bucket{le="5"}', values: 0+96x20}
      - {series: 'hornbeam_queue_seconds_bucket{le="10"}', values: 0+100x20}
      - {series: 'hornbeam_queue_seconds_bucket{le="+Inf"}', values: 0+100x20}
      - {series: hornbeam_request_seconds_count, values: 0+100x20}
      - {series: hornbeam_preemptions_total, values: 0+9x20}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[20m])
        eval_time: 20m
        exp_samples: []

  - name: An idle replica is not stalled
    interval: 1m
    input_series:
      - {series: 'hornbeam_cache_tokens{job="hornbeam"}', values: 4096x20}
      - {series: hornbeam_requests_running, values: 0x20}
      - {series: hornbeam_forward_passes_total, values: 70x20}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}

  - name: The last replica goes away
    interval: 1m
    input_series:
      - {series: 'hornbeam_cache_tokens{job="hornbeam",instance="a"}', values: 4096x4 stale}
      - {series: 'hornbeam_cache_tokens{job="hornbeam",instance="b"}', values: 4096x9 stale}
      - {series: 'hornbeam_cache_tokens{job="hornbeam",pod="hornbeam-writer-1"}', values: 4096x20}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 9m, exp_samples: []}
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 13m
        exp_samples: [{labels: '{alertname="HornbeamDown"}', value: 1}]

  - name: One of two replicas hangs
    interval: 1m
    input_series:
      - {series: 'hornbeam_requests_running{instance="a"}', values: 3x10}
      - {series: 'hornbeam_requests_running{instance="b"}', values: 3x10}
      - {series: 'hornbeam_forward_passes_total{instance="a"}', values: 0+900x10}
      - {series: 'hornbeam_forward_passes_total{instance="b"}', values: 0+900x4 3600x5}
    alert_rule_test:
      - alertname: HornbeamStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: b}
            exp_annotations:
              summary: b has running requests but finishes no step.
              description: A plugin or the device hangs. Restart the replica.

  - name: A follower refuses the new release, and so falls behind
    interval: 1m
    input_series:
      - {series: 'hornbeam_cache_tokens{job="hornbeam"}', values: 4096x20}
      - {series: hornbeam_catalog_stale_seconds, values: 0.3x2 60+60x18}
      - {series: hornbeam_failed_reloads_total, values: 0x2 1x18}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="HornbeamStaleCatalogs"}', value: 1}
          - {labels: '{alertname="HornbeamReloadFailed"}', value: 1}

  - name: An overloaded replica
    interval: 1m
    input_series:
      - {series: 'hornbeam_cache_tokens{job="hornbeam"}', values: 4096x20}
      - {series: 'hornbeam_responses_total{status="200"}', values: 0+100x20}
      - {series: 'hornbeam_errors_total{code="timeout"}', values: 0+3x20}
      - {series: 'hornbeam_errors_total{code="queue_full"}', values: 0+5x20}
      - {series: 'hornbeam_queue_seconds_bucket{le="5"}', values: 0+90x20}
      - {series: 'hornbeam_queue_seconds_bucket{le="10"}', values: 0+100x20}
      - {series: 'hornbeam_queue_seconds_bucket{le="+Inf"}', values: 0+100x20}
      - {series: hornbeam_request_seconds_count, values: 0+100x20}
      - {series: hornbeam_preemptions_total, values: 0+11x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="HornbeamFailingRequests"}', value: 1}
          - {labels: '{alertname="HornbeamRefusingRequests"}', value: 1}
          - {labels: '{alertname="HornbeamSlowQueue"}', value: 1}
          - {labels: '{alertname="HornbeamCacheTooSmall"}', value: 1}
