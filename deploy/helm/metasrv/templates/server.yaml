{{- $role := list . "server" }}
{{- $etcd := list . "etcd" }}
{{- $members := .Values.etcd.external }}
{{- if not $members }}
{{- $members = list }}
{{- range until 3 }}
{{- $members = append $members (printf "%s-%d.%s:2379" (include "metasrv.name" $etcd) . (include "metasrv.domain" $etcd)) }}
{{- end }}
{{- end }}
# Servers keep nothing on disk. A StatefulSet gives them the names that they advertise.
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "metasrv.metadata" $role | nindent 2 }}
spec:
  replicas: {{ .Values.server.replicas }}
  {{- include "metasrv.pods" $role | nindent 2 }}
      containers:
        - {{ include "metasrv.container" $role | indent 10 | trim }}
            {{- include "metasrv.settings" $role | nindent 12 }}
            - { name: METASRV_LISTEN, value: "0.0.0.0:3002" }
            - { name: METASRV_ADVERTISE, value: "$(POD).{{ include "metasrv.domain" $role }}:3002" }
            - name: METASRV_STORE
              value: "etcd://{{ join "," $members }}/{{ .Values.etcd.prefix }}?cacert=/etc/credentials/etcd-ca.crt&cert=/etc/credentials/etcd.crt&key=/etc/credentials/etcd.key"
          image: {{ quote .Values.image }}
          command: [metasrv, server]
          ports:
            - { name: grpc, containerPort: 3002 }
            - { name: https, containerPort: 4000 }
          startupProbe:
            httpGet: { scheme: HTTPS, port: 4000, path: /health }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { scheme: HTTPS, port: 4000, path: /health }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { scheme: HTTPS, port: 4000, path: /ready }
            periodSeconds: 5
            timeoutSeconds: 3
          volumeMounts:
            - { name: credentials, mountPath: /etc/credentials, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        {{- include "metasrv.credentials" $role | nindent 8 }}
        - { name: tmp, emptyDir: {} }
