{{- $role := list . "datanode" }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "metasrv.metadata" $role | nindent 2 }}
spec:
  replicas: {{ .Values.datanode.replicas }}
  {{- include "metasrv.pods" $role | nindent 2 }}
      containers:
        - {{ include "metasrv.container" $role | indent 10 | trim }}
            {{- include "metasrv.settings" $role | nindent 12 }}
            - { name: METASRV_LISTEN, value: "0.0.0.0:3003" }
            - { name: METASRV_ADVERTISE, value: "$(POD).{{ include "metasrv.domain" $role }}:3003" }
            - name: METASRV_ID
              valueFrom: { fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" } }
            - name: METASRV_ENGINE
              {{- with .Values.datanode.engineSecret }}
              valueFrom: { secretKeyRef: { name: {{ quote . }}, key: url } }
              {{- else }}
              value: sqlite:/data/engine
              {{- end }}
            - { name: METASRV_SINK_DIR, value: /data/sinks }
            - { name: TMPDIR, value: /data }
            {{- if .Values.datanode.jobSecret }}
            - { name: METASRV_SECRETS_DIR, value: /etc/secrets }
            {{- end }}
          image: {{ quote .Values.image }}
          command: [metasrv, datanode]
          ports:
            - { name: grpc, containerPort: 3003 }
            - { name: https, containerPort: 4000 }
          startupProbe:
            tcpSocket: { port: 3003 }
            periodSeconds: 2
            failureThreshold: 150
          # Not /health, which fails while PostgreSQL is down. A restart would not mend that.
          livenessProbe:
            tcpSocket: { port: 3003 }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { scheme: HTTPS, port: 4000, path: /ready }
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - { name: credentials, mountPath: /etc/credentials, readOnly: true }
            - { name: data, mountPath: /data }
            {{- if .Values.datanode.jobSecret }}
            - { name: secrets, mountPath: /etc/secrets, readOnly: true }
            {{- end }}
      volumes:
        {{- include "metasrv.credentials" $role | nindent 8 }}
        {{- with .Values.datanode.jobSecret }}
        - { name: secrets, secret: { secretName: {{ quote . }}, defaultMode: 288 } }
        {{- end }}
  {{- include "metasrv.storage" $role | nindent 2 }}
