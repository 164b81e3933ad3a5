#!/bin/sh
# write-manifests.sh [FOLDER]: writes the plain manifests from the chart, by default into deploy/kubernetes.
#
# They find workers by DNS and name no Secret's values, so they fit any namespace and need no permission.
set -eu
here=$(dirname "$0")
folder=${1:-$here/../kubernetes}

for file in model network-policy redis router worker; do
    text=$(helm template warmroute "$here/warmroute" --show-only "templates/$file.yaml" \
        --set model=HuggingFaceTB/SmolLM2-135M-Instruct,existingSecret=warmroute,discovery=dns)
    {
        echo "# Written from the Helm chart by deploy/helm/write-manifests.sh."
        printf '%s\n' "$text" | sed -e 1d -e '/^# Source: /d' -e '/^$/d'
    } >"$folder/$file.yaml"
done
