{{ include "pool.volume" (dict "root" . "name" .Release.Name "annotations" dict) }}
