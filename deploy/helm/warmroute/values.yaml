# A hub id, or a path inside the pods. It is the one value without a default.
model: ""
# Settings of docs/configuration.md that the routers and the workers both get, such as {served_model_name: coder}.
settings: {}
# The routers' TOML file, for tenants, aliases and upstreams. It is kept in a Secret.
config: ""
# For a gated model.
hfToken: ""
# A Secret of your own, in place of one with random values. Its keys: api-key, admin-key, redis-password,
# and as needed viewer-key, hf-token, worker-api-key, database-password, database-url and redis-url.
existingSecret: ""

# Where you pushed the two images, such as registry.example.com/team.
imageRegistry: ""
imagePullSecrets: []
# Leaves user and group ids to the cluster, as OpenShift demands.
arbitraryUserIds: false

router:
  image: "" # warmroute-router, at the chart's version
  replicas: 2
  # Settings for the routers alone, such as {max_queue_wait_s: 60}.
  settings: {}
  serviceType: ClusterIP
  serviceAnnotations: {}
  resources:
    requests: { cpu: "1", memory: 1Gi }
  env: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  volumes: []
  volumeMounts: []

workers:
  image: "" # warmroute-worker, at the chart's version
  replicas: 2
  # For each worker. They are used for tensor parallelism, unless vllmFlags has a parallel size.
  gpus: 1
  # The name under which nodes offer them, such as amd.com/gpu. Build the worker image on that maker's vLLM.
  gpuResource: nvidia.com/gpu
  # Where the GPUs' runtime is not the nodes' default, as on k3s and Talos: nvidia.
  runtimeClassName: ""
  vllmFlags: []
  # Simulated workers need no GPU and no weights.
  simulated: false
  # Host memory in which each worker keeps KV that has left its GPUs.
  cpuTierGib: 0
  # Workers pull KV from each other.
  peerPull: false
  # With pulls, how long a terminating worker stays so that its conversations can move warm.
  handOverSeconds: 120
  # Shared memory besides the CPU tier.
  sharedMemoryGib: 16
  # A ReadWriteMany claim for downloads, which all pods then share.
  modelCacheClaim: ""
  resources: {}
  env: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  volumes: []
  volumeMounts: []

# They only compute long prompts, and are otherwise like the workers.
prefillWorkers:
  replicas: 0

# Workers that you run already, in place of the chart's own: k8s+http://SERVICE.NAMESPACE:PORT or any worker URL.
existingWorkers: []

# How the routers find the chart's workers. dns needs no permission, but is slow to see a pod go.
discovery: kubernetes
# With autoscaling, the routers mark which worker is cheapest to lose. For that they may patch pods in its namespace.
deletionCosts: true
# Without it, the workers need worker-api-key.
networkPolicy: true

redis:
  # A Redis of your own, in place of the chart's. With existingSecret, set external and give it the key redis-url.
  url: ""
  external: false
  image: redis:7.4-alpine

# Keys, usage and budgets.
database:
  enabled: false
  # A PostgreSQL of your own, in place of the chart's. With existingSecret, set external and give it the key database-url.
  url: ""
  external: false
  image: postgres:17.6-alpine
  storage: 10Gi
  storageClass: ""

# A ServiceMonitor and alerts for the Prometheus operator, and dashboards for Grafana's sidecar.
monitoring:
  enabled: false
  # Set it if existingSecret has a viewer-key, with which Prometheus sees each tenant's figures.
  hasViewerKey: false
  # What your Prometheus selects by, such as {release: kube-prometheus-stack}.
  labels: {}

# KEDA sets the number of workers to warmroute_wanted_workers. It needs the routers' metrics in Prometheus.
autoscaling:
  enabled: false
  prometheusUrl: http://prometheus-operated.monitoring:9090
  minReplicas: 1
  maxReplicas: 8
  scaleDownDelaySeconds: 300
  # By default it selects by the labels that the ServiceMonitor gives.
  query: ""
