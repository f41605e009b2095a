{{/* Every pool's values by component, as JSON, with its `queue` and its worker's `arguments`. */}}
{{- define "chordal.pools" -}}
{{- $pools := dict }}
{{- range $kind, $values := .Values.pools }}
{{- $pool := deepCopy $values }}
{{- $_ := set $pool "queue" (printf "chordal.%s" $kind) }}
{{- $_ = set $pool "arguments" (list $kind) }}
{{- $_ = set $pools $kind $pool }}
{{- end }}
{{- range $name, $values := .Values.extraPools }}
{{- $pool := deepCopy $.Values.pools.capabilities }}
{{- range $key, $value := $values }}
{{- $_ := set $pool $key $value }}
{{- end }}
{{- $_ := set $pool "queue" (printf "chordal.capabilities.%s" $name) }}
{{- $_ = set $pool "arguments" (list "capabilities" "--pool" $name) }}
{{- $_ = set $pools (printf "pool-%s" $name) $pool }}
{{- end }}
{{- toJson $pools }}
{{- end }}
