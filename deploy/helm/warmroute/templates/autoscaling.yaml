{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- $name := include "warmroute.name" $ }}
{{- if $.Values.existingWorkers }}
{{- fail "autoscaling scales the chart's own workers, and existingWorkers leaves it none" }}
{{- end }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}-worker
spec:
  scaleTargetRef: { name: {{ $name }}-worker }
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ .scaleDownDelaySeconds }}
          policies:
            - { type: Pods, value: 1, periodSeconds: 120 } # the others take over its conversations first
  triggers:
    - type: prometheus
      metricType: AverageValue # with a threshold of 1, the answer is the number of pods
      metadata:
        serverAddress: {{ quote .prometheusUrl }}
        query: {{ .query | default (printf "max(warmroute_wanted_workers{namespace=%q,service=%q})" $.Release.Namespace $name) | toJson }}
        threshold: "1"
        ignoreNullValues: "false" # no answer must not read as no traffic
{{- end }}
{{- end }}
