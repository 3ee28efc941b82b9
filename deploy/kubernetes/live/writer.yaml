apiVersion: apps/v1
kind: Deployment
metadata:
  name: hornbeam-writer
spec:
  template:
    spec:
      containers:
        - name: hornbeam
          env:
            # Named, so that a writer that could take no change does not start.
            - name: HORNBEAM_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: hornbeam, key: HORNBEAM_ADMIN_KEY}
