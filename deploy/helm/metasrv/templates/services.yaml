{{- $ports := dict "server" (dict "grpc" 3002 "https" 4000) "datanode" (dict "grpc" 3003 "https" 4000) }}
{{- if not .Values.etcd.external }}
{{- $_ := set $ports "etcd" (dict "client" 2379 "peer" 2380) }}
{{- end }}
{{- range $name, $named := $ports }}
{{- $role := list $ $name }}
---
apiVersion: v1
kind: Service
metadata: {{- include "metasrv.metadata" $role | nindent 2 }}
spec:
  clusterIP: None
  # Pods must find each other in order to become ready.
  publishNotReadyAddresses: true
  selector: {{- include "metasrv.labels" $role | nindent 4 }}
  ports:
    {{- range $port, $number := $named }}
    - { name: {{ $port }}, port: {{ $number }} }
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "metasrv.metadata" $role | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "metasrv.labels" $role | nindent 6 }}
{{- end }}
