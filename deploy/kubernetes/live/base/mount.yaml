apiVersion: apps/v1
kind: Deployment
metadata:
  name: hornbeam
spec:
  template:
    spec:
      containers:
        - name: hornbeam
          volumeMounts:
            - {name: catalog-dir, mountPath: /catalog-dir}
      volumes:
        - name: catalog-dir
          persistentVolumeClaim: {claimName: hornbeam-catalogs}
