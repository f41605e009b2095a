apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "chordal.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "chordal.release" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
automountServiceAccountToken: false
