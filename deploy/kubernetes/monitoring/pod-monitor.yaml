# For the Prometheus Operator.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: hornbeam
spec:
  selector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [hornbeam, hornbeam-writer]}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      relabelings:
        - {targetLabel: job, replacement: hornbeam}
      authorization:
        credentials:
          name: hornbeam
          key: HORNBEAM_API_KEY
