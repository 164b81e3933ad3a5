{{- if .Values.networkPolicy }}
{{- $name := include "warmroute.name" . -}}
# KV events carry prompts and salts with no authentication, so only the routers reach the other pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-private
spec:
  podSelector:
    matchExpressions:
      - key: app.kubernetes.io/name
        operator: In
        values: [{{ $name }}-worker, {{ $name }}-prefill, {{ $name }}-redis, {{ $name }}-database]
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: {{ $name }}-router }
{{- if or .Values.workers.peerPull .Values.prefillWorkers.replicas }}
---
# KV moves between workers over ports that they choose as they go.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-kv-moves
spec:
  podSelector:
    matchExpressions:
      - { key: app.kubernetes.io/name, operator: In, values: [{{ $name }}-worker, {{ $name }}-prefill] }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - { key: app.kubernetes.io/name, operator: In, values: [{{ $name }}-worker, {{ $name }}-prefill] }
{{- end }}
{{- end }}
