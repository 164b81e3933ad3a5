{{- $workers := .Values.workers }}
{{- $kinds := ternary (list) (list "worker") (not (empty .Values.existingWorkers)) }}
{{- if .Values.prefillWorkers.replicas }}
{{- $kinds = append $kinds "prefill" }}
{{- end }}
{{- /* Until the routers have seen the pod go, and its conversations have pulled their KV from it. */}}
{{- $stay := add (ternary 10 40 (eq .Values.discovery "kubernetes")) (ternary $workers.handOverSeconds 0 $workers.peerPull) }}
{{- $resources := deepCopy $workers.resources }}
{{- $namesGpus := regexMatch "/gpu( |$)" (keys ($resources.limits | default dict) | join " ") }}
{{- if and $workers.gpus (not $workers.simulated) (not $namesGpus) }}
{{- $resources = merge $resources (dict "limits" (dict ($workers.gpuResource | default "nvidia.com/gpu") $workers.gpus)) }}
{{- end }}
{{- range $kind := $kinds }}
{{- $name := printf "%s-%s" (include "warmroute.name" $) $kind }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  {{- if eq $kind "prefill" }}
  replicas: {{ $.Values.prefillWorkers.replicas }}
  {{- else if not $.Values.autoscaling.enabled }}
  replicas: {{ $workers.replicas }}
  {{- else }}
  {{- /* The number is the scaler's. If it were only left out, Kubernetes would set it to 1. */}}
  {{- with lookup "apps/v1" "Deployment" $.Release.Namespace $name }}
  replicas: {{ .spec.replicas }}
  {{- end }}
  {{- end }}
  selector:
    matchLabels: { app.kubernetes.io/name: {{ $name }} }
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 } # needs no spare GPU
  progressDeadlineSeconds: 3600
  template:
    metadata:
      labels: { app.kubernetes.io/name: {{ $name }} }
      annotations:
        checksum/settings: {{ list $.Values.model $.Values.settings | toJson | sha256sum | quote }}
        {{- with $workers.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "warmroute.pod" (list $ $workers (dict "fsGroup" 10001)) | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add $stay 140 }} # preStop, --shutdown-timeout, and a margin
      containers:
        - name: worker
          image: {{ include "warmroute.image" (list $ (ternary "router" "worker" $workers.simulated)) }}
          args:
            - worker
            - --host=$(POD_IP) # IPv4 or IPv6, as the cluster has it
            {{- if $.Values.networkPolicy }}
            - --allow-unauthenticated # the NetworkPolicy lets in only the routers
            {{- end }}
            - --port=8000
            - --events-port=5557
            {{- if $workers.simulated }}
            - --engine=sim
            {{- end }}
            {{- with $workers.cpuTierGib }}
            - --cpu-tier-gib={{ . }}
            {{- end }}
            {{- if $workers.peerPull }}
            - --peer-pull
            {{- end }}
            {{- if $.Values.prefillWorkers.replicas }}
            - --role={{ ternary "prefill" "decode" (eq $kind "prefill") }}
            {{- end }}
            - --
            {{- if not (regexMatch "parallel[-_]size|(^| )-(tp|pp|dp|pcp)\\b" (join " " $workers.vllmFlags)) }}
            - --tensor-parallel-size={{ max 1 $workers.gpus }} # keep it equal to the limit of GPUs
            {{- end }}
            - --shutdown-timeout=120
            {{- range $workers.vllmFlags }}
            - {{ include "warmroute.literal" . }}
            {{- end }}
          envFrom:
            - configMapRef: { name: {{ include "warmroute.name" $ }}-model }
          env:
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            {{- include "warmroute.sharedSecrets" $ | nindent 12 }}
            {{- range $workers.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - { name: http, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 720 # an hour to download and load the weights
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 10
          lifecycle:
            preStop:
              exec: { command: [sleep, "{{ $stay }}"] } # until the routers no longer need it
          resources:
            {{- toYaml $resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: shm, mountPath: /dev/shm }
            {{- range $workers.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- include "warmroute.modelVolume" $ | nindent 8 }}
        {{- /* Each data-parallel rank has a tier of its own, and there is at most one for each GPU. */}}
        {{- $tiers := mul (ceil $workers.cpuTierGib | int) (max 1 $workers.gpus) }}
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: {{ add $workers.sharedMemoryGib $tiers }}Gi } }
        {{- range $workers.volumes }}
        - {{ toJson . }}
        {{- end }}
---
# Headless, so that its name resolves to the address of every worker.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: {{ $name }} }
  ports:
    - { name: http, port: 8000, targetPort: http }
{{- end }}
