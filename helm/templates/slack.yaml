{{- define "chordal.slackEnv" -}}
{{ include "chordal.fromSecret" (list "SLACK_BOT_TOKEN" .botTokenSecret) }}
{{ include "chordal.fromSecret" (list "SLACK_APP_TOKEN" .appTokenSecret) }}
{{- end }}

{{- if .Values.slack.enabled }}
{{ include "chordal.deployment" (dict "root" . "component" "slack" "values" .Values.slack "replicas" 1
  "command" (list "chordal" "slack")
  "env" (include "chordal.slackEnv" .Values.slack)) }}
{{- end }}
