{{/* The capacity in MiB. */}}
{{- define "pool.mebibytes" -}}
{{- $text := .Values.capacity | toString | nospace -}}
{{- if not (regexMatch "^[0-9]+(\\.[0-9]+)?[MGT]iB?$" $text) -}}
{{- fail (printf "capacity is %q. Use a size in Mi, Gi or Ti, such as 32Gi." $text) -}}
{{- end -}}
{{- $unit := get (dict "M" 1 "G" 1024 "T" 1048576) (regexFind "[MGT]" $text) -}}
{{- mulf (regexFind "^[0-9.]+" $text) $unit | int64 -}}
{{- end }}

{{/* A value as the text of an argument. Helm would print a large number as 1e+06, and a map in Go's syntax. */}}
{{- define "pool.text" -}}
{{- kindIs "string" . | ternary . (toJson .) -}}
{{- end }}

{{/* A volume on the node's folder, and its claim. Pod Security's baseline forbids a hostPath only in a pod itself. */}}
{{- define "pool.volume" -}}
{{- $volume := printf "%s-%s" .root.Release.Namespace .name -}}
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ $volume }}
  annotations: {{ toJson .annotations }}
spec:
  # A claim cannot change its size, and nothing enforces this one. The holder sets the real capacity.
  capacity: {storage: 1Pi}
  accessModes: [ReadWriteMany]
  storageClassName: ""
  claimRef: {namespace: {{ .root.Release.Namespace | quote }}, name: {{ .name | quote }}}
  hostPath:
    path: {{ printf "%s/%s.%s" .root.Values.nodePath .root.Release.Namespace .root.Release.Name | quote }}
    type: DirectoryOrCreate
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .name }}
  annotations: {{ toJson .annotations }}
spec:
  volumeName: {{ $volume }}
  accessModes: [ReadWriteMany]
  storageClassName: ""
  resources:
    requests: {storage: 1Mi}
{{- end }}

{{- define "pool.pod" -}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
automountServiceAccountToken: false
enableServiceLinks: false  # A Service named vllm would set VLLM_PORT.
securityContext:
  runAsUser: {{ int64 .Values.user }}
  runAsNonRoot: {{ ne (int64 .Values.user) (int64 0) }}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "pool.container" -}}
image: {{ .Values.image | quote }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{/* For deleting the files of any user in the pool's folder. */}}
{{- define "pool.rootContainer" -}}
image: {{ .Values.image | quote }}
securityContext:
  runAsUser: 0
  runAsNonRoot: false
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL], add: [CHOWN, DAC_OVERRIDE, FOWNER]}
{{- end }}
