{{- $account := print (include "warmroute.name" .) "-router" }}
{{- with include "warmroute.watchedServices" . | fromJson }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
{{- range $namespace, $services := . }}
{{- $role := ternary $account (print $account "." $.Release.Namespace) (eq $namespace $.Release.Namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role }}
  namespace: {{ quote $namespace }}
rules:
  - apiGroups: [""]
    resources: [services]
    resourceNames: {{ toJson $services }}
    verbs: [get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch{{ if and $.Values.autoscaling.enabled $.Values.deletionCosts }}, patch{{ end }}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $role }}
  namespace: {{ quote $namespace }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role }} }
subjects:
  - { kind: ServiceAccount, name: {{ $account }}, namespace: {{ quote $.Release.Namespace }} }
{{- end }}
{{- end }}
