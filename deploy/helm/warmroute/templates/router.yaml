{{- $name := include "warmroute.name" . }}
{{- $secret := include "warmroute.secretName" . }}
{{- $watched := include "warmroute.watchedServices" . | fromJson -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-router
spec:
  replicas: {{ .Values.router.replicas }}
  selector:
    matchLabels: { app.kubernetes.io/name: {{ $name }}-router }
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: {{ $name }}-router }
      annotations:
        {{- merge (dict) (.Values.router.podAnnotations | default dict) (dict "prometheus.io/scrape" "true" "prometheus.io/port" "8000") | toYaml | nindent 8 }}
        checksum/settings: {{ list .Values.model .Values.settings .Values.config .Values.database.url .Values.redis.url | toJson | sha256sum | quote }}
    spec:
      {{- include "warmroute.pod" (list . .Values.router (dict "fsGroup" 10001)) | nindent 6 }}
      {{- if $watched }}
      serviceAccountName: {{ $name }}-router
      {{- else }}
      automountServiceAccountToken: false
      {{- end }}
      terminationGracePeriodSeconds: {{ dig "drain_timeout_s" (dig "drain_timeout_s" 120 .Values.settings) .Values.router.settings | add 25 }} # preStop, drain_timeout_s, and a margin
      containers:
        - name: router
          image: {{ include "warmroute.image" (list . "router") }}
          args:
            - serve
            - --host= # every address, IPv4 and IPv6
            - --port=8000
            {{- range $flag, $urls := include "warmroute.workerUrls" . | fromJson }}
            {{- range $urls }}
            - {{ printf "--%s=%s" $flag . | quote }}
            {{- end }}
            {{- end }}
            {{- if .Values.config }}
            - --config=/config/warmroute.toml
            {{- end }}
          envFrom:
            - configMapRef: { name: {{ $name }}-model }
          env:
            - name: WARMROUTE_API_KEY
              valueFrom: { secretKeyRef: { name: {{ $secret }}, key: api-key } }
            - name: WARMROUTE_ADMIN_KEY
              valueFrom: { secretKeyRef: { name: {{ $secret }}, key: admin-key } }
            - name: WARMROUTE_VIEWER_KEY
              valueFrom: { secretKeyRef: { name: {{ $secret }}, key: viewer-key, optional: true } }
            {{- if include "warmroute.externalRedis" . }}
            - name: WARMROUTE_REDIS
              valueFrom: { secretKeyRef: { name: {{ $secret }}, key: redis-url } }
            {{- else }}
            - name: REDISCLI_AUTH
              valueFrom: { secretKeyRef: { name: {{ $secret }}, key: redis-password } }
            - name: WARMROUTE_REDIS
              value: redis://{{ $name }}-redis:6379
            {{- end }}
            {{- if eq (include "warmroute.database" .) "external" }}
            - name: WARMROUTE_DATABASE
              valueFrom: { secretKeyRef: { name: {{ $secret }}, key: database-url } }
            {{- else if include "warmroute.database" . }}
            - name: PGPASSWORD
              valueFrom: { secretKeyRef: { name: {{ $secret }}, key: database-password } }
            - name: WARMROUTE_DATABASE
              value: postgresql://warmroute@{{ $name }}-database/warmroute
            {{- end }}
            {{- include "warmroute.sharedSecrets" . | nindent 12 }}
            {{- range $setting, $value := .Values.router.settings }}
            - { name: WARMROUTE_{{ upper $setting }}, value: {{ include "warmroute.literal" $value }} }
            {{- end }}
            {{- range .Values.router.env }}
            - {{ toJson . }}
            {{- end }}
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
            {{- toYaml .Values.router.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: tmp, mountPath: /tmp }
            {{- if .Values.config }}
            - { name: config, mountPath: /config, readOnly: true }
            {{- end }}
            {{- range .Values.router.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- include "warmroute.modelVolume" . | nindent 8 }}
        - { name: tmp, emptyDir: {} }
        {{- if .Values.config }}
        - { name: config, secret: { secretName: {{ $name }}-config } }
        {{- end }}
        {{- range .Values.router.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: { app.kubernetes.io/name: {{ $name }}-router }
  {{- with .Values.router.serviceAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- if ne .Values.router.serviceType "ClusterIP" }}
  type: {{ .Values.router.serviceType }}
  {{- end }}
  selector: { app.kubernetes.io/name: {{ $name }}-router }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-router
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: {{ $name }}-router }
