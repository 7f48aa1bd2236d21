{{- if not .Values.etcd.external }}
{{- $role := list . "etcd" }}
{{- $domain := include "metasrv.domain" $role }}
{{- $peers := list }}
{{- range until 3 }}
{{- $pod := printf "%s-%d" (include "metasrv.name" $role) . }}
{{- $peers = append $peers (printf "%s=https://%s.%s:2380" $pod $pod $domain) }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "metasrv.metadata" $role | nindent 2 }}
spec:
  replicas: 3
  {{- include "metasrv.pods" $role | nindent 2 }}
      containers:
        - {{ include "metasrv.container" $role | indent 10 | trim }}
            - { name: ETCD_NAME, value: "$(POD)" }
            - { name: ETCD_DATA_DIR, value: /data/etcd }
            - { name: ETCD_INITIAL_CLUSTER, value: {{ join "," $peers | quote }} }
            - { name: ETCD_ADVERTISE_CLIENT_URLS, value: "https://$(POD).{{ $domain }}:2379" }
            - { name: ETCD_INITIAL_ADVERTISE_PEER_URLS, value: "https://$(POD).{{ $domain }}:2380" }
            - { name: ETCD_LISTEN_CLIENT_URLS, value: "https://0.0.0.0:2379" }
            - { name: ETCD_LISTEN_PEER_URLS, value: "https://0.0.0.0:2380" }
            # For the probes. It serves /health and /metrics, and no keys.
            - { name: ETCD_LISTEN_METRICS_URLS, value: "http://0.0.0.0:2381" }
            - { name: ETCD_AUTO_COMPACTION_MODE, value: periodic }
            - { name: ETCD_AUTO_COMPACTION_RETENTION, value: 5m }
            - { name: ETCD_QUOTA_BACKEND_BYTES, value: "8589934592" }
            - { name: ETCD_SNAPSHOT_COUNT, value: "10000" }
            {{- range list "ETCD" "ETCD_PEER" }}
            - { name: {{ . }}_CLIENT_CERT_AUTH, value: "true" }
            - { name: {{ . }}_TRUSTED_CA_FILE, value: /etc/credentials/ca.crt }
            - { name: {{ . }}_CERT_FILE, value: /etc/credentials/tls.crt }
            - { name: {{ . }}_KEY_FILE, value: /etc/credentials/tls.key }
            {{- end }}
          image: {{ quote .Values.etcd.image }}
          command: [/usr/local/bin/etcd]
          ports:
            - { name: client, containerPort: 2379 }
            - { name: peer, containerPort: 2380 }
          startupProbe:
            tcpSocket: { port: 2380 }
            periodSeconds: 2
            failureThreshold: 150
          # Not /health, which fails without a quorum. A restart would not mend that.
          livenessProbe:
            tcpSocket: { port: 2380 }
            timeoutSeconds: 5
          # A full etcd stays ready, so that it can be reached to be compacted.
          readinessProbe:
            httpGet: { scheme: HTTP, port: 2381, path: "/health?exclude=NOSPACE" }
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - { name: credentials, mountPath: /etc/credentials, readOnly: true }
            - { name: data, mountPath: /data }
      volumes:
        {{- include "metasrv.credentials" $role | nindent 8 }}
  {{- include "metasrv.storage" $role | nindent 2 }}
{{- end }}
