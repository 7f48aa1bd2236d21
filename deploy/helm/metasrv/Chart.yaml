apiVersion: v2
name: metasrv
description: A metadata server that runs DDL as durable procedures, with its datanodes and etcd
version: 0.1.0
appVersion: 0.1.0
# A datanode's id is its pod's apps.kubernetes.io/pod-index label, which older releases lack.
kubeVersion: ">=1.28.0-0"
