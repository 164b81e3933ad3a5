# Written from the Helm chart by deploy/helm/write-manifests.sh.
apiVersion: v1
kind: Service
metadata:
  name: warmroute-redis
spec:
  selector: { app.kubernetes.io/name: warmroute-redis }
  ports:
    - { name: redis, port: 6379, targetPort: redis }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmroute-redis
spec:
  replicas: 1
  strategy: { type: Recreate } # two at once would split the routers
  selector:
    matchLabels: { app.kubernetes.io/name: warmroute-redis }
  template:
    metadata:
      labels: { app.kubernetes.io/name: warmroute-redis }
    spec:
      # Service links would set WARMROUTE_PORT, which is one of warmroute's settings.
      enableServiceLinks: false
      securityContext: {"runAsNonRoot":true,"runAsUser":999,"seccompProfile":{"type":"RuntimeDefault"}}
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: "redis:7.4-alpine"
          # It saves nothing, since the routers refill it.
          args: [redis-server, --save, "", --requirepass, $(REDISCLI_AUTH)]
          env:
            - name: REDISCLI_AUTH
              valueFrom: { secretKeyRef: { name: warmroute, key: redis-password } }
          ports:
            - { name: redis, containerPort: 6379 }
          readinessProbe:
            exec: { command: [sh, -c, redis-cli ping | grep -q PONG] }
          resources:
            requests: { cpu: 100m, memory: 768Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
