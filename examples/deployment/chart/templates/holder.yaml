{{- $pool := include "pool.mebibytes" . | int64 }}
{{- /* Linux's own records of the slots and the process come on top, and then the margin that a pool always leaves. */}}
{{- $used := add $pool (div $pool 32) 96 }}
{{- $memory := add $used (min (div $used 3) 2048) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-holder
spec:
  selector:
    matchLabels: {app: {{ .Release.Name }}-holder}
  template:
    metadata:
      labels: {app: {{ .Release.Name }}-holder}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: {{ .Values.holder.port | quote }}}
    spec:
      {{- include "pool.pod" . | nindent 6 }}
      priorityClassName: {{ .Values.holder.priorityClassName | quote }}
      initContainers:
        # The kubelet creates the folder for root. Nothing would reserve the memory of an earlier user's pool.
        - name: own-the-folder
          {{- include "pool.rootContainer" . | nindent 10 }}
          command:
            - sh
            - -c
            - chown $0 /kv && chmod 700 /kv && find /kv -mindepth 1 -maxdepth 1 ! -user $0 -exec rm -rf {} +
            - {{ int64 .Values.user | quote }}
          resources: &resources
            requests: {cpu: 100m, memory: {{ $memory }}Mi}
            limits: {memory: {{ $memory }}Mi}
          volumeMounts:
            - {name: kv, mountPath: /kv}
      containers:
        - name: holder
          {{- include "pool.container" . | nindent 10 }}
          command:
            - mooncake-conn
            - hold
            - --capacity={{ $pool }}MiB
            - --host=$(POD_IP)
            - --port={{ .Values.holder.port }}
            {{- with .Values.ttl }}
            - {{ printf "--ttl=%v" . | quote }}
            {{- end }}
          env:
            - {name: MOONCAKE_CONN_DIRECTORY, value: /kv}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: PYTHONUNBUFFERED, value: "1"}
          ports:
            - {name: metrics, containerPort: {{ .Values.holder.port }}}
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 10  # Shrinking a large pool takes minutes.
          resources: *resources
          volumeMounts:
            - {name: kv, mountPath: /kv}
      volumes:
        - {name: kv, persistentVolumeClaim: {claimName: {{ .Release.Name | quote }}}}
