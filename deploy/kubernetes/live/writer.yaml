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
            # A release comes as a rollout, and the new pod carries the patches over to it.
            - {name: HORNBEAM_RELOAD_AT_START, value: "true"}
