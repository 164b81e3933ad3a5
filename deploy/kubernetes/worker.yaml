# Written from the Helm chart by deploy/helm/write-manifests.sh.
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
---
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
      annotations:
        checksum/settings: "4ee3be32610bb8566af76813c905175ddf857dbc5352fa0209816420f9376fe2"
    spec:
      # Service links would set WARMROUTE_PORT, which is one of warmroute's settings.
      enableServiceLinks: false
      securityContext: {"fsGroup":10001,"runAsNonRoot":true,"seccompProfile":{"type":"RuntimeDefault"}}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 180 # preStop, --shutdown-timeout, and a margin
      containers:
        - name: worker
          image: "warmroute-worker:0.2.0"
          args:
            - worker
            - --host=$(POD_IP) # IPv4 or IPv6, as the cluster has it
            - --allow-unauthenticated # the NetworkPolicy lets in only the routers
            - --port=8000
            - --events-port=5557
            - --
            - --tensor-parallel-size=1 # keep it equal to the limit of GPUs
            - --shutdown-timeout=120
          envFrom:
            - configMapRef: { name: warmroute-model }
          env:
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            - name: HF_TOKEN
              valueFrom: { secretKeyRef: { name: warmroute, key: hf-token, optional: true } }
            - name: WARMROUTE_WORKER_API_KEY
              valueFrom: { secretKeyRef: { name: warmroute, key: worker-api-key, optional: true } }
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
              exec: { command: [sleep, "40"] } # until the routers no longer need it
          resources:
            limits:
              nvidia.com/gpu: 1
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: models, emptyDir: {} }
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 16Gi } }
