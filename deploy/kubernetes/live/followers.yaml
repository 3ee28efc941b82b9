apiVersion: apps/v1
kind: Deployment
metadata:
  name: hornbeam
spec:
  template:
    spec:
      containers:
        - name: hornbeam
          env:
            - {name: HORNBEAM_CATALOG_DIR_READ_ONLY, value: "true"}
          volumeMounts:
            - {name: catalog-dir, mountPath: /catalog-dir, readOnly: true}
