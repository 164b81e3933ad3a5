apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmroute-worker
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: warmroute-worker }
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 } # needs no spare GPU
  progressDeadlineSeconds: 3600
  template:
    metadata:
      labels: { app.kubernetes.io/name: warmroute-worker }
    spec:
      # Service links would set WARMROUTE_PORT, which is one of the worker's settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 180 # preStop, --shutdown-timeout, and a margin
      securityContext: { runAsNonRoot: true, fsGroup: 10001 }
      containers:
        - name: worker
          image: warmroute-worker:0.1.0 # deploy/worker.Dockerfile, pushed to your registry
          args:
            - worker
            - --host=0.0.0.0
            - --port=8000
            - --events-port=5557
            - --
            - --tensor-parallel-size=1 # keep it equal to nvidia.com/gpu
            - --shutdown-timeout=120
          envFrom:
            - configMapRef: { name: warmroute-model }
          env:
            - name: HF_TOKEN
              valueFrom: { secretKeyRef: { name: warmroute, key: hf-token, optional: true } }
          ports:
            - { name: http, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 720 # an hour to download and load the weights
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 10
          lifecycle:
            preStop:
              exec: { command: [sleep, "40"] } # until DNS caches have expired and the routers have looked
          resources:
            limits: { nvidia.com/gpu: 1 }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: models, emptyDir: {} } # a ReadWriteMany claim here saves each pod the download
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 16Gi } }
---
# Headless, so that its name resolves to the address of every worker.
apiVersion: v1
kind: Service
metadata:
  name: warmroute-worker
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: warmroute-worker }
  ports:
    - { name: http, port: 8000, targetPort: http }
