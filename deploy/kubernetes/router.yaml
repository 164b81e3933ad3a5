# Written from the Helm chart by deploy/helm/write-manifests.sh.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warmroute-router
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: warmroute-router }
---
apiVersion: v1
kind: Service
metadata:
  name: warmroute
  labels: { app.kubernetes.io/name: warmroute-router }
spec:
  selector: { app.kubernetes.io/name: warmroute-router }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmroute-router
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: warmroute-router }
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: warmroute-router }
      annotations:
        prometheus.io/port: "8000"
        prometheus.io/scrape: "true"
        checksum/settings: "978ff10df658bf59f0ba077df5ecf24a659d14c3635b806935ca6c70c78259cf"
    spec:
      # Service links would set WARMROUTE_PORT, which is one of warmroute's settings.
      enableServiceLinks: false
      securityContext: {"fsGroup":10001,"runAsNonRoot":true,"seccompProfile":{"type":"RuntimeDefault"}}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 145 # preStop, drain_timeout_s, and a margin
      containers:
        - name: router
          image: "warmroute-router:0.2.0"
          args:
            - serve
            - --host= # every address, IPv4 and IPv6
            - --port=8000
            - "--worker=dns+http://warmroute-worker:8000"
          envFrom:
            - configMapRef: { name: warmroute-model }
          env:
            - name: WARMROUTE_API_KEY
              valueFrom: { secretKeyRef: { name: warmroute, key: api-key } }
            - name: WARMROUTE_ADMIN_KEY
              valueFrom: { secretKeyRef: { name: warmroute, key: admin-key } }
            - name: WARMROUTE_VIEWER_KEY
              valueFrom: { secretKeyRef: { name: warmroute, key: viewer-key, optional: true } }
            - name: REDISCLI_AUTH
              valueFrom: { secretKeyRef: { name: warmroute, key: redis-password } }
            - name: WARMROUTE_REDIS
              value: redis://warmroute-redis:6379
            - name: HF_TOKEN
              valueFrom: { secretKeyRef: { name: warmroute, key: hf-token, optional: true } }
            - name: WARMROUTE_WORKER_API_KEY
              valueFrom: { secretKeyRef: { name: warmroute, key: worker-api-key, optional: true } }
          ports:
            - { name: http, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: { command: [sleep, "10"] } # until the Service has stopped sending here
          resources:
            requests:
              cpu: "1"
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: models, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
