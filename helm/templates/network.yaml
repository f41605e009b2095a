{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "chordal.metadata" (list . "closed") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "chordal.release" . | nindent 6 }}
  policyTypes: [Ingress]

{{- $labels := set (include "chordal.release" . | fromYaml) "chordal/client" "true" }}
{{- $own := list (dict "podSelector" (dict "matchLabels" $labels)) }}
{{- $redis := concat $own .Values.networkPolicy.redisClients }}
{{- if .Values.keda.enabled }}
{{- $redis = append $redis (dict "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .Values.keda.namespace))) }}
{{- end }}
{{- $http := .Values.networkPolicy.httpClients }}
{{- $ports := dict "redis" 6379 "postgresql" 5432 "qdrant" 6333 "api" 8000 "flower" 5555 }}
{{- range $component, $peers := dict "redis" $redis "postgresql" $own "qdrant" $own "api" $http "flower" $http }}
{{- $values := get $.Values $component }}
{{- /* An empty `from` would let everyone in. */}}
{{- if and $peers (or $values.bundled $values.enabled) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "chordal.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "chordal.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{- toYaml $peers | nindent 8 }}
      ports:
        - port: {{ get $ports $component }}
{{- end }}
{{- end }}
{{- end }}
