{{/* At most 30 characters, so that the longest name made from it, a KEDA autoscaler's, fits 63. */}}
{{- define "chordal.name" -}}
{{- $name := .Release.Name | replace "." "-" }}
{{- if not (and (contains "chordal" $name) (regexMatch "^[a-z]" $name)) }}
{{- $name = printf "chordal-%s" $name }}
{{- end }}
{{- if gt (len $name) 30 }}
{{- $name = printf "%s-%s" (trunc 23 $name | trimSuffix "-") (sha256sum $name | trunc 6) }}
{{- end }}
{{- $name }}
{{- end }}

{{- define "chordal.secret" -}}
{{ .Values.existingSecret | default (include "chordal.name" .) }}
{{- end }}

{{- define "chordal.release" -}}
app.kubernetes.io/name: chordal
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* This and the rest of the file take (list ROOT COMPONENT ...). */}}
{{- define "chordal.selector" -}}
{{ include "chordal.release" (first .) }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "chordal.metadata" -}}
name: {{ include "chordal.name" (first .) }}-{{ index . 1 }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "chordal.selector" . | nindent 2 }}
{{- end }}

{{/* ... PORT */}}
{{- define "chordal.service" -}}
apiVersion: v1
kind: Service
metadata: {{- include "chordal.metadata" . | nindent 2 }}
spec:
  selector: {{- include "chordal.selector" . | nindent 4 }}
  ports:
    - {name: main, port: {{ index . 2 }}}
{{- end }}

{{- define "chordal.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "chordal.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "chordal.selector" . | nindent 6 }}
{{- end }}
