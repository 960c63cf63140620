{{- if .Values.engine.model }}
{{- $engine := .Values.engine }}
{{- $connector := dict "kv_connector" "MooncakeShmConnector" "kv_role" "kv_both" "kv_connector_extra_config" $engine.settings }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-vllm
spec:
  replicas: {{ $engine.replicas }}
  strategy: {{ toJson $engine.strategy }}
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
          args: {{ toStrings $engine.args | toJson }}
          env:
            - {name: MOONCAKE_CONN_DIRECTORY, value: /kv}
            {{- /* torch asks for the user's name, and the image may not know this user. */}}
            {{- range $name, $value := merge (deepCopy $engine.env) (dict "HOME" "/home/vllm" "USER" "vllm") }}
            - {name: {{ quote $name }}, value: {{ quote $value }}}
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
