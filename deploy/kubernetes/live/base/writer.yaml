apiVersion: apps/v1
kind: Deployment
metadata:
  name: hornbeam-writer
spec:
  replicas: 1
  progressDeadlineSeconds: 1800
  strategy:
    type: Recreate # The new pod could not take the folder while the old one holds it.
  selector:
    matchLabels: {app.kubernetes.io/name: hornbeam-writer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: hornbeam-writer}
    spec: {} # copied from the Deployment hornbeam
---
apiVersion: v1
kind: Service
metadata:
  name: hornbeam-writer
spec:
  selector: {app.kubernetes.io/name: hornbeam-writer}
  ports:
    - {name: http, port: 8000, targetPort: http}
