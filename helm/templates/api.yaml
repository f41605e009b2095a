{{- if .Values.api.enabled }}
{{ include "chordal.deployment" (dict "root" . "component" "api" "values" .Values.api "replicas" .Values.api.replicas
  "command" (list "chordal" "serve" "--host" "0.0.0.0" "--port" "8000")
  "env" (include "chordal.fromOwnSecret" (list . "CHORDAL_API_TOKENS" "api-tokens"))
  "container" (include "chordal.httpProbes" (list 8000 "/healthz"))) }}
---
{{ include "chordal.service" (list . "api" 8000) }}
---
{{ include "chordal.budget" (list . "api") }}
{{- end }}
