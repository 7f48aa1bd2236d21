# Build it from deploy/Dockerfile, and push it where your cluster can pull it.
image: metasrv:0.1.0
imagePullSecrets: []
clusterDomain: cluster.local

# Each role's `secret` holds that role's folder from deploy/credentials. Empty means RELEASE-ROLE.
# Each role also takes `nodeSelector`, `tolerations`, and `env`, a list of further variables such as METASRV_LEASE_TTL.

server:
  replicas: 3
  secret: ""
  resources:
    requests: { cpu: 250m, memory: 512Mi }

datanode:
  # Drain a datanode before you scale it away. Regions have no replicas.
  replicas: 3
  secret: ""
  storage: 20Gi
  storageClass: ""
  # A secret whose key `url` is a postgres:// URL, to keep the regions there in place of SQLite.
  engineSecret: ""
  # A secret with the files that `password_secret` names.
  jobSecret: ""
  resources:
    requests: { cpu: 250m, memory: 512Mi }

etcd:
  # The HOST:PORT of each member of an etcd of your own. If there are none, the chart runs three.
  external: []
  prefix: metasrv
  image: quay.io/coreos/etcd:v3.5.33
  secret: ""
  storage: 20Gi
  storageClass: ""
  resources:
    requests: { cpu: 250m, memory: 512Mi }
