{{- $name := include "warmroute.name" . }}
{{- if and .Values.existingSecret (or .Values.hfToken .Values.database.url) }}
{{- fail "with existingSecret, hfToken and database.url go into that Secret, as hf-token and database-url" }}
{{- end }}
{{- if and .Values.database.external (not .Values.existingSecret) (not .Values.database.url) }}
{{- fail "database.external needs existingSecret, with the key database-url" }}
{{- end }}
{{- if not .Values.existingSecret }}
{{- $earlier := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  annotations:
    helm.sh/resource-policy: keep # the database's volume outlives the release, and needs its password
data:
  {{- range list "api-key" "admin-key" "viewer-key" "redis-password" "database-password" (ternary "" "worker-api-key" .Values.networkPolicy) | compact }}
  {{ . }}: {{ get $earlier . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
  {{- with .Values.hfToken }}
  hf-token: {{ b64enc . | quote }}
  {{- end }}
  {{- with .Values.database.url }}
  database-url: {{ b64enc . | quote }}
  {{- end }}
{{- end }}
{{- with .Values.config }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-config
data:
  warmroute.toml: {{ b64enc . | quote }}
{{- end }}
