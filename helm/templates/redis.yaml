{{- define "chordal.redisContainer" -}}
command:
  - redis-server
  - --port
  - "6379"
  - --dir
  - /data
  - --requirepass
  - $(REDISCLI_AUTH)
  - --appendonly
  - "yes"
  - --appendfsync
  - always
  - --save
  - ""
  - --maxmemory
  - {{ .Values.redis.maxmemory | quote }}
  - --maxmemory-policy
  - noeviction
env:
  {{- include "chordal.fromOwnSecret" (list . "REDISCLI_AUTH" "redis-password") | nindent 2 }}
readinessProbe:
  exec:
    command: [sh, -c, redis-cli -p 6379 ping | grep -q PONG]
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}

{{- if .Values.redis.bundled }}
{{ include "chordal.store" (dict "root" . "component" "redis" "user" 999 "port" 6379 "folder" "/data" "container" (include "chordal.redisContainer" .)) }}
{{- end }}
