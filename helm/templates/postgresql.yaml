{{- define "chordal.postgresqlContainer" -}}
env:
  - {name: POSTGRES_USER, value: chordal}
  - {name: POSTGRES_DB, value: chordal}
  {{- include "chordal.fromOwnSecret" (list . "POSTGRES_PASSWORD" "postgresql-password") | nindent 2 }}
  {{- /* PostgreSQL must own its folder, and root owns the top of a volume. */}}
  - {name: PGDATA, value: /var/lib/postgresql/data/cluster}
readinessProbe:
  exec:
    command: [pg_isready, -h, 127.0.0.1, -U, chordal]
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}

{{- if .Values.postgresql.bundled }}
{{ include "chordal.store" (dict "root" . "component" "postgresql" "user" 999 "port" 5432 "folder" "/var/lib/postgresql/data" "sockets" "/var/run/postgresql" "container" (include "chordal.postgresqlContainer" .)) }}
{{- end }}
