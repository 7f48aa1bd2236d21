# 3 etcd members, 3 servers and 3 datanodes, with TLS and tokens. In this folder:
#   docker compose build && docker compose up --detach
#   docker compose run --rm cli node list
name: metasrv

x-metasrv: &metasrv
  image: metasrv:0.1.0
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-service: &service
  restart: unless-stopped
  depends_on:
    credentials: { condition: service_completed_successfully }

x-client-settings: &client-settings
  METASRV_SERVER: server1:3002,server2:3002,server3:3002
  METASRV_TLS_CA: /etc/credentials/ca.crt
  METASRV_TLS_SERVER_NAME: metasrv
  METASRV_TOKEN_FILE: /etc/credentials/token

x-service-settings: &service-settings
  <<: *client-settings
  METASRV_TLS_CERT: /etc/credentials/tls.crt
  METASRV_TLS_KEY: /etc/credentials/tls.key
  METASRV_AUTH_FILE: /etc/credentials/auth
  METASRV_HTTP: 0.0.0.0:4000

x-healthcheck: &healthcheck
  test: [CMD, curl, --fail, --silent, --noproxy, "*", --cacert, /etc/credentials/ca.crt, "https://localhost:4000/ready"]
  interval: 5s
  start_period: 30s

x-etcd: &etcd
  <<: *service
  image: quay.io/coreos/etcd:v3.5.33
  entrypoint: [/usr/local/bin/etcd]
  read_only: true
  security_opt: ["no-new-privileges:true"]
  environment:
    ETCD_DATA_DIR: /data/etcd
    ETCD_INITIAL_CLUSTER: etcd1=https://etcd1:2380,etcd2=https://etcd2:2380,etcd3=https://etcd3:2380
    ETCD_LISTEN_CLIENT_URLS: https://0.0.0.0:2379
    ETCD_LISTEN_PEER_URLS: https://0.0.0.0:2380
    ETCD_AUTO_COMPACTION_MODE: periodic
    ETCD_AUTO_COMPACTION_RETENTION: 5m
    ETCD_QUOTA_BACKEND_BYTES: "8589934592"
    ETCD_SNAPSHOT_COUNT: "10000"
    ETCD_CLIENT_CERT_AUTH: "true"
    ETCD_TRUSTED_CA_FILE: /etc/credentials/ca.crt
    ETCD_CERT_FILE: /etc/credentials/tls.crt
    ETCD_KEY_FILE: /etc/credentials/tls.key
    ETCD_PEER_CLIENT_CERT_AUTH: "true"
    ETCD_PEER_TRUSTED_CA_FILE: /etc/credentials/ca.crt
    ETCD_PEER_CERT_FILE: /etc/credentials/tls.crt
    ETCD_PEER_KEY_FILE: /etc/credentials/tls.key

x-server: &server
  <<: [*metasrv, *service]
  healthcheck: *healthcheck
  volumes: ["server-credentials:/etc/credentials:ro"]
  environment:
    <<: *service-settings
    METASRV_LISTEN: 0.0.0.0:3002
    METASRV_STORE: etcd://etcd1:2379,etcd2:2379,etcd3:2379?cacert=/etc/credentials/etcd-ca.crt&cert=/etc/credentials/etcd.crt&key=/etc/credentials/etcd.key

x-datanode: &datanode
  <<: [*metasrv, *service]
  healthcheck: *healthcheck
  environment:
    <<: *service-settings
    METASRV_LISTEN: 0.0.0.0:3003
    METASRV_ENGINE: sqlite:/data/engine
    METASRV_SINK_DIR: /data/sinks
    METASRV_SECRETS_DIR: /etc/secrets
    TMPDIR: /data

services:
  # Makes the certificates and tokens at the first start. Each role is given only its own.
  credentials:
    <<: *metasrv
    build: { context: .., dockerfile: deploy/Dockerfile }
    network_mode: none
    entrypoint: [metasrv-credentials]
    command: [/credentials, etcd1, etcd2, etcd3]
    volumes:
      - authority:/credentials/authority
      - etcd-credentials:/credentials/etcd
      - server-credentials:/credentials/server
      - datanode-credentials:/credentials/datanode
      - admin-credentials:/credentials/admin
      - writer-credentials:/credentials/writer
      - reader-credentials:/credentials/reader
      - prometheus-credentials:/credentials/prometheus

  cli:
    <<: *metasrv
    profiles: [cli]
    environment: *client-settings
    tmpfs: [/tmp]
    volumes: ["admin-credentials:/etc/credentials:ro", "secrets:/etc/secrets"]

  etcd1:
    <<: *etcd
    command: [--name=etcd1, "--advertise-client-urls=https://etcd1:2379", "--initial-advertise-peer-urls=https://etcd1:2380"]
    volumes: ["etcd1:/data", "etcd-credentials:/etc/credentials:ro"]

  etcd2:
    <<: *etcd
    command: [--name=etcd2, "--advertise-client-urls=https://etcd2:2379", "--initial-advertise-peer-urls=https://etcd2:2380"]
    volumes: ["etcd2:/data", "etcd-credentials:/etc/credentials:ro"]

  etcd3:
    <<: *etcd
    command: [--name=etcd3, "--advertise-client-urls=https://etcd3:2379", "--initial-advertise-peer-urls=https://etcd3:2380"]
    volumes: ["etcd3:/data", "etcd-credentials:/etc/credentials:ro"]

  server1:
    <<: *server
    command: [server, --advertise, "server1:3002"]
    ports: ["127.0.0.1:4011:4000"]

  server2:
    <<: *server
    command: [server, --advertise, "server2:3002"]
    ports: ["127.0.0.1:4012:4000"]

  server3:
    <<: *server
    command: [server, --advertise, "server3:3002"]
    ports: ["127.0.0.1:4013:4000"]

  datanode1:
    <<: *datanode
    command: [datanode, --id, "1", --advertise, "datanode1:3003"]
    volumes: ["datanode1:/data", "datanode-credentials:/etc/credentials:ro", "secrets:/etc/secrets:ro"]

  datanode2:
    <<: *datanode
    command: [datanode, --id, "2", --advertise, "datanode2:3003"]
    volumes: ["datanode2:/data", "datanode-credentials:/etc/credentials:ro", "secrets:/etc/secrets:ro"]

  datanode3:
    <<: *datanode
    command: [datanode, --id, "3", --advertise, "datanode3:3003"]
    volumes: ["datanode3:/data", "datanode-credentials:/etc/credentials:ro", "secrets:/etc/secrets:ro"]

volumes:
  authority:
  etcd-credentials:
  server-credentials:
  datanode-credentials:
  admin-credentials:
  writer-credentials:
  reader-credentials:
  prometheus-credentials:
  secrets:
  etcd1:
  etcd2:
  etcd3:
  datanode1:
  datanode2:
  datanode3:
