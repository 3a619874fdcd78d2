# Built from deploy/Dockerfile. Required.
image: ""
imagePullSecrets: []

# The text of kvguard.toml, without its secret_file line. Required: --set-file policy=FILE
policy: ""
# The files that it names, such as a jwks_file, by name: --set-file 'files.jwks\.json=FILE'
files: {}

# Either name a Secret that has the keys `secret` and `router-key`, or give both values with --set-file.
secret:
  existing: ""
  master: ""
  routerKey: ""

replicas:
  count: 2
  # Flags of `kvguard serve`, with --model-path. Required.
  args: []
  env: []
  volumes: []
  volumeMounts: []
  resources:
    limits:
      nvidia.com/gpu: 1
  nodeSelector: {}
  tolerations: []
  startSeconds: 1800

router:
  # sglang_router or smg
  module: sglang_router
  resources: {}

# Each pod holds nginx and the edge.
edge:
  count: 2
  nginxImage: nginxinc/nginx-unprivileged:1.27-alpine
  resources: {}
  service:
    type: ClusterIP
    port: 80

networkPolicy:
  enabled: true
  # Who may call the fleet, as NetworkPolicy peers. Empty: anyone who can reach the Service.
  tenants: []
  # Who else may reach the replicas and the edge's status: Prometheus, and wherever you run status and purge.
  operators: []
