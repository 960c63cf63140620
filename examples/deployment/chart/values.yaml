# Build it from the Dockerfile beside this chart. The holder needs only mooncake-conn, and the engines vLLM too.
image: registry.example.com/vllm-mooncake-conn
imagePullSecrets: []

# The pool's memory on each node, in Mi, Gi or Ti. The holder's pod reserves that and a little more.
capacity: 32Gi
# Expire blocks that are not used for this long, such as 1h.
# To raise it later, also run `mooncake-conn ttl` in each holder.
ttl: ""
# The holder and all engines must run as this user. Changing it empties the pool.
user: 2000
# Each release gets a folder in this one. It must be on a tmpfs of the node, with room for the capacity.
nodePath: /dev/shm/mooncake-conn

# The nodes that get a pool. The chart's engines run on the same ones. A node that you take out keeps its pool until it
# restarts, or until you delete the release's folder there.
nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

holder:
  port: 9400  # For /metrics and /health.
  priorityClassName: ""

# `helm uninstall` keeps removing the pools for so long, while the last pods end.
uninstallSeconds: 60

# An optional Deployment of vLLM. It is left out unless there is a model.
engine:
  model: ""
  replicas: 2
  args: []
  env: []  # As in a container, and so is the next.
  envFrom: []
  # Further settings of mooncake-conn, such as {tiers: ["s3://bucket/kv"]}.
  settings: {}
  # These need no room for the pool.
  resources:
    limits: {memory: 32Gi, nvidia.com/gpu: 1}
  shmSize: 2Gi
  startupSeconds: 1800
  # A node seldom has a spare GPU, so each old pod ends before its replacement starts.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  volumes: []
  volumeMounts: []
