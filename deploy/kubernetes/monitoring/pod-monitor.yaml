# For the Prometheus Operator.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: hornbeam
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: hornbeam
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:
        credentials:
          name: hornbeam
          key: HORNBEAM_API_KEY
