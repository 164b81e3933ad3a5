{{- if .Values.monitoring.enabled }}
{{- $name := include "warmroute.name" . }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: {{ $name }}-router }
  endpoints:
    - port: http
      interval: 15s
      {{- if or .Values.monitoring.hasViewerKey (not .Values.existingSecret) }}
      authorization:
        credentials: { name: {{ include "warmroute.secretName" . }}, key: viewer-key }
      {{- end }}
      relabelings:
        - { action: replace, targetLabel: job, replacement: warmroute } # the name that the alerts expect
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  {{- .Files.Get "files/alerts.yml" | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboards
  labels: { grafana_dashboard: "1" }
data:
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  warmroute-{{ base $path }}: {{ $.Files.Get $path | toJson }}
  {{- end }}
{{- end }}
