# Its storage class must let several nodes mount it, and support file locks, as NFSv4 does.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: hornbeam-catalogs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
