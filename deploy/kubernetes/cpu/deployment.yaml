apiVersion: apps/v1
kind: Deployment
metadata:
  name: hornbeam
spec:
  template:
    spec:
      containers:
        - name: hornbeam
          # The engine takes its number of threads and the size of its cache from the limits.
          resources:
            requests: {cpu: "4", memory: 8Gi, ephemeral-storage: 10Gi}
            limits: {cpu: "4", memory: 8Gi}
