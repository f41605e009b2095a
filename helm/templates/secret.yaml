{{- if not .Values.existingSecret }}
{{- $name := include "chordal.name" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $claim := printf "data-%s-postgresql-0" $name }}
{{- if and .Values.postgresql.bundled (not $kept) (lookup "v1" "PersistentVolumeClaim" .Release.Namespace $claim) }}
{{- fail (printf "The volume %s holds an archive, but the Secret %s with its password is gone. Restore the Secret, name another in existingSecret, or delete the volume." $claim $name) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "chordal.release" . | nindent 4 }}
  annotations:
    {{- /* The volumes outlive the release, and PostgreSQL's remembers its password. */}}
    helm.sh/resource-policy: keep
data:
  {{- range list "redis-password" "postgresql-password" "qdrant-api-key" "flower-password" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
  api-tokens: {{ get $kept "api-tokens" | default (dict "admin" (randAlphaNum 40) | toJson | b64enc) | quote }}
{{- end }}
