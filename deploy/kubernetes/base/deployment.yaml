apiVersion: apps/v1
kind: Deployment
metadata:
  name: hornbeam
spec:
  # No `replicas`: the autoscaler owns that number.
  progressDeadlineSeconds: 1800
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    spec:
      # Else the Service named hornbeam makes Kubernetes set HORNBEAM_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 135 # preStop, the drain, and time to exit
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: hornbeam
      containers:
        - name: hornbeam
          image: hornbeam
          envFrom:
            - configMapRef:
                name: hornbeam
            - secretRef:
                name: hornbeam
          env:
            # Named, so that a pod without the key does not start rather than serve anyone.
            - name: HORNBEAM_API_KEY
              valueFrom:
                secretKeyRef:
                  name: hornbeam
                  key: HORNBEAM_API_KEY
          ports:
            - name: http
              containerPort: 8000
          startupProbe: # 20 minutes to download and load the model
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 240
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
          lifecycle:
            # SIGTERM makes new requests get 503, so let the Service drop this pod first.
            preStop:
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
