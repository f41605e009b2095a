{{- with include "chordal.projectFiles" . | fromYaml }}
{{- $data := dict }}
{{- range $path, $text := . }}
{{- $_ := set $data (include "chordal.projectKey" $path) $text }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "chordal.metadata" (list $ "project") | nindent 2 }}
data: {{- toYaml $data | nindent 2 }}
{{- end }}
