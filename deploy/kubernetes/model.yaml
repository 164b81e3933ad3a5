# Written from the Helm chart by deploy/helm/write-manifests.sh.
# The routers and the workers must render alike, so both take their WARMROUTE_* settings from here.
#
# The secrets have no default. Create them first:
#   kubectl create secret generic warmroute --from-literal=api-key=... --from-literal=admin-key=... \
#     --from-literal=redis-password=... [--from-literal=hf-token=...]
apiVersion: v1
kind: ConfigMap
metadata:
  name: warmroute-model
data:
  WARMROUTE_MODEL: "HuggingFaceTB/SmolLM2-135M-Instruct"
  HF_HUB_DISABLE_TELEMETRY: "1"
