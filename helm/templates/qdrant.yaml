{{- define "chordal.qdrantContainer" -}}
env:
  {{- include "chordal.fromOwnSecret" (list . "QDRANT__SERVICE__API_KEY" "qdrant-api-key") | nindent 2 }}
  - {name: QDRANT__TELEMETRY_DISABLED, value: "true"}
  - {name: QDRANT__STORAGE__SNAPSHOTS_PATH, value: /qdrant/storage/snapshots}
  - {name: QDRANT_INIT_FILE_PATH, value: /tmp/initialized}
readinessProbe:
  httpGet: {port: 6333, path: /readyz}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}

{{- if .Values.qdrant.bundled }}
{{ include "chordal.store" (dict "root" . "component" "qdrant" "user" 1000 "port" 6333 "folder" "/qdrant/storage" "container" (include "chordal.qdrantContainer" .)) }}
{{- end }}
