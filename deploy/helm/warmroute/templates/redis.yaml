{{- if not (include "warmroute.externalRedis" .) }}
{{- $name := include "warmroute.name" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-redis
spec:
  replicas: 1
  strategy: { type: Recreate } # two at once would split the routers
  selector:
    matchLabels: { app.kubernetes.io/name: {{ $name }}-redis }
  template:
    metadata:
      labels: { app.kubernetes.io/name: {{ $name }}-redis }
    spec:
      {{- include "warmroute.pod" (list . dict (dict "runAsUser" 999)) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          # It saves nothing, since the routers refill it.
          args: [redis-server, --save, "", --requirepass, $(REDISCLI_AUTH)]
          env:
            - name: REDISCLI_AUTH
              valueFrom: { secretKeyRef: { name: {{ include "warmroute.secretName" . }}, key: redis-password } }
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
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-redis
spec:
  selector: { app.kubernetes.io/name: {{ $name }}-redis }
  ports:
    - { name: redis, port: 6379, targetPort: redis }
{{- end }}
