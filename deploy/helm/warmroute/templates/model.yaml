# The routers and the workers must render alike, so both take their WARMROUTE_* settings from here.
{{- with .Values.existingSecret }}
#
# The secrets have no default. Create them first:
#   kubectl create secret generic {{ . }} --from-literal=api-key=... --from-literal=admin-key=... \
#     --from-literal=redis-password=... [--from-literal=hf-token=...]
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "warmroute.name" . }}-model
data:
  WARMROUTE_MODEL: {{ toJson .Values.model }}
  {{- range $name, $value := .Values.settings }}
  WARMROUTE_{{ upper $name }}: {{ include "warmroute.settingText" $value | toJson }}
  {{- end }}
  HF_HUB_DISABLE_TELEMETRY: "1"
