{{- define "warmroute.name" -}}
{{- ternary .Release.Name (printf "%s-warmroute" .Release.Name) (contains "warmroute" .Release.Name) | trunc 42 | trimSuffix "-" -}}
{{- end }}

{{- define "warmroute.secretName" -}}
{{- .Values.existingSecret | default (include "warmroute.name" .) -}}
{{- end }}

{{/* Takes the root and the image's kind: router or worker. */}}
{{- define "warmroute.image" -}}
{{- $root := first . }}
{{- $given := ternary $root.Values.router.image $root.Values.workers.image (eq (last .) "router") }}
{{- $prefix := $root.Values.imageRegistry | trimSuffix "/" }}
{{- $given | default (printf "%s/warmroute-%s:%s" $prefix (last .) $root.Chart.AppVersion | trimPrefix "/") | quote -}}
{{- end }}

{{/* A setting as its variable holds it. */}}
{{- define "warmroute.settingText" -}}
{{- if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end -}}
{{- end }}

{{/* Kubernetes expands $(NAME) in arguments and variables, unless the sign is doubled. */}}
{{- define "warmroute.literal" -}}
{{- include "warmroute.settingText" . | replace "$" "$$" | toJson -}}
{{- end }}

{{/* "own", "external" or nothing. */}}
{{- define "warmroute.database" -}}
{{- if or .Values.database.url .Values.database.external }}external{{ else if .Values.database.enabled }}own{{ end -}}
{{- end }}

{{/* The URLs that the routers are given, by flag, as JSON. */}}
{{- define "warmroute.workerUrls" -}}
{{- $form := ternary (printf "k8s+http://%%s.%s:8000" .Release.Namespace) "dns+http://%s:8000" (eq .Values.discovery "kubernetes") }}
{{- $name := include "warmroute.name" . }}
{{- $urls := dict "worker" (.Values.existingWorkers | default (list (printf $form (print $name "-worker")))) }}
{{- if .Values.prefillWorkers.replicas }}
{{- $_ := set $urls "prefill-worker" (list (printf $form (print $name "-prefill"))) }}
{{- end }}
{{- toJson $urls -}}
{{- end }}

{{/* The Services whose pods the routers watch, by namespace, as JSON. */}}
{{- define "warmroute.watchedServices" -}}
{{- $services := dict }}
{{- range $urls := include "warmroute.workerUrls" . | fromJson }}
{{- range $urls }}
{{- if hasPrefix "k8s+" . }}
{{- $parts := regexSplit "[.:/]" (regexReplaceAll "^.*(//|@)" . "") -1 }}
{{- $namespace := index $parts 1 }}
{{- $_ := set $services $namespace (append (get $services $namespace | default list) (first $parts)) }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $services -}}
{{- end }}

{{/* What routers and workers both take from the Secret. */}}
{{- define "warmroute.sharedSecrets" -}}
- name: HF_TOKEN
  valueFrom: { secretKeyRef: { name: {{ include "warmroute.secretName" . }}, key: hf-token, optional: true } }
- name: WARMROUTE_WORKER_API_KEY
  valueFrom: { secretKeyRef: { name: {{ include "warmroute.secretName" . }}, key: worker-api-key, optional: true } }
{{- end }}

{{/* What every pod has. Takes the root, the pod's own values, and the ids that its image needs. */}}
{{- define "warmroute.pod" -}}
{{- $root := first . }}
{{- $security := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- if not $root.Values.arbitraryUserIds }}{{ $security = merge $security (last .) }}{{ end -}}
# Service links would set WARMROUTE_PORT, which is one of warmroute's settings.
enableServiceLinks: false
securityContext: {{ toJson $security }}
{{- range $key, $value := merge (pick (index . 1) "nodeSelector" "tolerations" "affinity" "runtimeClassName") (pick $root.Values "imagePullSecrets") }}
{{- with $value }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* Not empty if the routers use a Redis that the chart does not run. */}}
{{- define "warmroute.externalRedis" -}}
{{- if or .Values.redis.url .Values.redis.external }}true{{ end -}}
{{- end }}

{{- define "warmroute.modelVolume" -}}
{{- with .Values.workers.modelCacheClaim -}}
- { name: models, persistentVolumeClaim: { claimName: {{ quote . }} } }
{{- else -}}
- { name: models, emptyDir: {} }
{{- end }}
{{- end }}
