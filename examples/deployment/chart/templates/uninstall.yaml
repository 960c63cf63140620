{{- /* A pool outlives its pods, so that upgrades keep it. These hooks remove it from every node after an uninstall. */}}
{{- $name := printf "%s-uninstall" .Release.Name }}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{ include "pool.volume" (dict "root" . "name" $name "annotations" $hook) }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1") $hook | toJson }}
spec:
  selector:
    matchLabels: {app: {{ $name }}}
  template:
    metadata:
      labels: {app: {{ $name }}}
    spec:
      {{- include "pool.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: 1
      containers:
        - name: remove
          {{- include "pool.rootContainer" . | nindent 10 }}
          # An engine that has yet to end may create its pool again.
          command: [sh, -c, "while true; do find /kv -mindepth 1 -maxdepth 1 -exec rm -rf {} +; sleep 1; done"]
          resources:
            limits: {memory: 256Mi}
          volumeMounts:
            - {name: kv, mountPath: /kv}
      volumes:
        - {name: kv, persistentVolumeClaim: {claimName: {{ $name }}}}
---
# Helm deletes the hooks once this has ended.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "2") $hook | toJson }}
spec:
  template:
    spec:
      {{- include "pool.pod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: wait
          {{- include "pool.container" . | nindent 10 }}
          command: [sleep, {{ .Values.uninstallSeconds | quote }}]
          resources:
            limits: {memory: 32Mi}
