{{- $wanted := false }}
{{- range include "chordal.pools" . | fromJson }}
{{- $wanted = or $wanted .workspace }}
{{- end }}
{{- if and $wanted (not .Values.workspace.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "chordal.metadata" (list . "workspace") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec: {{- include "chordal.claim" (list .Values.workspace .Values.workspace.accessMode) | nindent 2 }}
{{- end }}
