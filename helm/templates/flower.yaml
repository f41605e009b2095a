{{- define "chordal.flowerEnv" -}}
{{ include "chordal.fromOwnSecret" (list . "LOGIN_PASSWORD" "flower-password") }}
- {name: FLOWER_BASIC_AUTH, value: "admin:$(LOGIN_PASSWORD)"}
{{- /* Scaled pools would otherwise fill its list with workers that are gone. */}}
- {name: FLOWER_PURGE_OFFLINE_WORKERS, value: "300"}
{{- end }}

{{- if .Values.flower.enabled }}
{{ include "chordal.deployment" (dict "root" . "component" "flower" "values" .Values.flower "replicas" 1 "redisOnly" true
  "command" (list "celery" "-A" "chordal_workers" "flower" "--address=0.0.0.0" "--port=5555")
  "env" (include "chordal.flowerEnv" .)
  "container" (include "chordal.httpProbes" (list 5555 "/healthcheck"))) }}
---
{{ include "chordal.service" (list . "flower" 5555) }}
{{- end }}
