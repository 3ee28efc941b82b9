# Helm values for Prometheus Adapter, which offers these two gauges to the autoscaler.
rules:
  custom:
    - seriesQuery: '{__name__=~"hornbeam_requests_waiting|hornbeam_requests_running",pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: max by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
