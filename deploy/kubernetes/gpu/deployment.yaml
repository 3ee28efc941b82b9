apiVersion: apps/v1
kind: Deployment
metadata:
  name: hornbeam
spec:
  strategy:
    rollingUpdate: # A cluster seldom has a spare GPU for a surge.
      maxSurge: 0
      maxUnavailable: 1
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: hornbeam
          resources:
            requests: {cpu: "4", memory: 32Gi, ephemeral-storage: 40Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: "1"}
