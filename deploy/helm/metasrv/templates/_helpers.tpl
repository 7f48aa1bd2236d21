{{/* Each template takes (list $ ROLE). */}}

{{- define "metasrv.name" -}}
{{- $root := first . -}}
{{- if gt (len $root.Release.Name) 43 }}{{ fail "the release's name may have 43 characters" }}{{ end -}}
{{ $root.Release.Name }}-{{ last . }}
{{- end }}

{{/* What follows a pod's name in its host name. */}}
{{- define "metasrv.domain" -}}
{{ include "metasrv.name" . }}.{{ (first .).Release.Namespace }}.svc.{{ (first .).Values.clusterDomain }}
{{- end }}

{{- define "metasrv.secret" -}}
{{ (get (first .).Values (last .)).secret | default (include "metasrv.name" .) }}
{{- end }}

{{- define "metasrv.labels" -}}
app.kubernetes.io/name: metasrv
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "metasrv.metadata" -}}
name: {{ include "metasrv.name" . }}
labels: {{- include "metasrv.labels" . | nindent 2 }}
{{- end }}

{{/* A StatefulSet's spec, up to the end of its pods' settings. */}}
{{- define "metasrv.pods" -}}
{{- $values := (first .).Values -}}
{{- $role := get $values (last .) -}}
serviceName: {{ include "metasrv.name" . }}
# None is ready until several run.
podManagementPolicy: Parallel
selector:
  matchLabels: {{- include "metasrv.labels" . | nindent 4 }}
template:
  metadata:
    labels: {{- include "metasrv.labels" . | nindent 6 }}
  spec:
    automountServiceAccountToken: false
    # They would be read as METASRV_* and ETCD_* settings.
    enableServiceLinks: false
    imagePullSecrets: {{ toJson $values.imagePullSecrets }}
    nodeSelector: {{ toJson ($role.nodeSelector | default dict) }}
    tolerations: {{ toJson ($role.tolerations | default list) }}
    securityContext:
      runAsNonRoot: true
      runAsUser: 65532
      runAsGroup: 65532
      fsGroup: 65532
      fsGroupChangePolicy: OnRootMismatch
      seccompProfile: { type: RuntimeDefault }
    topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {{- include "metasrv.labels" . | nindent 12 }}
{{- end }}

{{/* A container's settings, up to the end of its first variables. */}}
{{- define "metasrv.container" -}}
{{- $role := get (first .).Values (last .) -}}
name: {{ last . }}
resources: {{ toJson $role.resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
env:
  - name: POD
    valueFrom: { fieldRef: { fieldPath: metadata.name } }
  {{- range $role.env }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "metasrv.settings" -}}
{{- $server := list (first .) "server" -}}
{{- $servers := list -}}
{{- range until (int (first .).Values.server.replicas) -}}
{{- $servers = append $servers (printf "%s-%d.%s:3002" (include "metasrv.name" $server) . (include "metasrv.domain" $server)) -}}
{{- end -}}
- { name: METASRV_SERVER, value: {{ join "," $servers | quote }} }
- { name: METASRV_HTTP, value: "0.0.0.0:4000" }
- { name: METASRV_TLS_SERVER_NAME, value: metasrv }
- { name: METASRV_TLS_CA, value: /etc/credentials/ca.crt }
- { name: METASRV_TLS_CERT, value: /etc/credentials/tls.crt }
- { name: METASRV_TLS_KEY, value: /etc/credentials/tls.key }
- { name: METASRV_TOKEN_FILE, value: /etc/credentials/token }
- { name: METASRV_AUTH_FILE, value: /etc/credentials/auth }
{{- end }}

{{- define "metasrv.credentials" -}}
- name: credentials
  secret: { secretName: {{ include "metasrv.secret" . | quote }}, defaultMode: 288 } # 0440
{{- end }}

{{- define "metasrv.storage" -}}
{{- $role := get (first .).Values (last .) -}}
volumeClaimTemplates:
  - metadata: { name: data }
    spec:
      accessModes: [ReadWriteOnce]
      resources: { requests: { storage: {{ $role.storage | quote }} } }
      {{- with $role.storageClass }}
      storageClassName: {{ quote . }}
      {{- end }}
{{- end }}
