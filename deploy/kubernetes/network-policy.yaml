# Written from the Helm chart by deploy/helm/write-manifests.sh.
# KV events carry prompts and salts with no authentication, so only the routers reach the other pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmroute-private
spec:
  podSelector:
    matchExpressions:
      - key: app.kubernetes.io/name
        operator: In
        values: [warmroute-worker, warmroute-prefill, warmroute-redis, warmroute-database]
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: warmroute-router }
