# The metrics reach it through Prometheus Adapter: see ../monitoring/adapter-values.yaml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: hornbeam
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: hornbeam
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: hornbeam_requests_waiting}
        target: {type: AverageValue, averageValue: "4"}
    # Nothing waits until a batch is full. Without this, busy replicas would be taken away.
    - type: Pods
      pods:
        metric: {name: hornbeam_requests_running}
        target: {type: AverageValue, averageValue: "16"}
  behavior:
    scaleUp: # A new pod relieves the queue only once its model has loaded.
      policies:
        - {type: Pods, value: 2, periodSeconds: 120}
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 180}
