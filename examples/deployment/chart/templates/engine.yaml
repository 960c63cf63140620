{{- if .Values.engine.model }}
{{- $engine := .Values.engine }}
{{- range $name, $_ := pick $engine.settings "pool" "directory" "group" "capacity" }}
{{- fail (printf "Leave %s out of engine.settings: the engines must use the holder's pool." $name) }}
{{- end }}
{{- $connector := dict "kv_connector" "MooncakeShmConnector" "kv_role" "kv_both" "kv_connector_extra_config" $engine.settings }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-vllm
spec:
  replicas: {{ $engine.replicas }}
  strategy: {{ eq ($engine.strategy.type | default "") "Recreate" | ternary (dict "type" "Recreate") $engine.strategy | toJson }}
  selector:
    matchLabels: {app: {{ .Release.Name }}-vllm}
  template:
    metadata:
      labels: {app: {{ .Release.Name }}-vllm}
    spec:
      {{- include "pool.pod" . | nindent 6 }}
      affinity:
        podAffinity:
          # Only the engines of one node share.
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app: {{ .Release.Name }}-vllm}
      containers:
        - name: vllm
          {{- include "pool.container" . | nindent 10 }}
          command: [vllm, serve, {{ $engine.model | quote }}, --kv-transfer-config, {{ toJson $connector | quote }}]
          {{- with $engine.args }}
          args:
            {{- range . }}
            - {{ include "pool.text" . | quote }}
            {{- end }}
          {{- end }}
          envFrom: {{ toJson $engine.envFrom }}
          env:
            - {name: MOONCAKE_CONN_DIRECTORY, value: /kv}
            {{- /* torch asks for the user's name, and the image may not know this user. */}}
            - {name: USER, value: vllm}
            - {name: HOME, value: /home/vllm}
            {{- range $engine.env }}
            {{- if hasPrefix "MOONCAKE_CONN_" .name }}
            {{- fail (printf "Leave %s out of engine.env: the engines must use the holder's pool." .name) }}
            {{- end }}
            - {{ hasKey . "value" | ternary (dict "name" .name "value" (include "pool.text" .value)) . | toJson }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: {{ div $engine.startupSeconds 5 | add1 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $engine.resources }}
          volumeMounts:
            - {name: kv, mountPath: /kv}
            - {name: shm, mountPath: /dev/shm}
            - {name: home, mountPath: /home/vllm}
            {{- range $engine.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: kv, persistentVolumeClaim: {claimName: {{ .Release.Name | quote }}}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $engine.shmSize }}}}
        - {name: home, emptyDir: {}}
        {{- range $engine.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-vllm
spec:
  selector: {app: {{ .Release.Name }}-vllm}
  ports:
    - {name: http, port: 8000, targetPort: http}
{{- end }}
