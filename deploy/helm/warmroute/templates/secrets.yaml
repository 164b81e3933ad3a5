{{- $name := include "warmroute.name" . }}
{{- $given := dict "hf-token" .Values.hfToken "database-url" .Values.database.url "redis-url" .Values.redis.url }}
{{- if and .Values.existingSecret (values $given | compact) }}
{{- fail "with existingSecret, hfToken, database.url and redis.url go into that Secret, as hf-token, database-url and redis-url" }}
{{- end }}
{{- range $store, $values := pick .Values "database" "redis" }}
{{- if and $values.external (not $.Values.existingSecret) (not $values.url) }}
{{- fail (printf "%s.external needs existingSecret, with the key %s-url" $store $store) }}
{{- end }}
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
  {{- range $key, $value := $given }}
  {{- with $value }}
  {{ $key }}: {{ b64enc . | quote }}
  {{- end }}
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
