{{/*
A bundled server with one volume, and its Service. Takes a dict of `root`, `component`, `user`,
`port`, `folder` (where the volume goes) and `container` (more of it, as YAML).
*/}}
{{- define "chordal.store" -}}
{{- $values := get .root.Values .component }}
{{- $who := list .root .component }}
{{- include "chordal.service" (append $who .port) }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "chordal.metadata" $who | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ include "chordal.name" .root }}-{{ .component }}
  selector:
    matchLabels: {{- include "chordal.selector" $who | nindent 6 }}
  template:
    metadata:
      labels: {{- include "chordal.selector" $who | nindent 8 }}
    spec:
      {{- include "chordal.confinedPod" (list .root .user) | nindent 6 }}
      terminationGracePeriodSeconds: 60
      {{- with pick $values "nodeSelector" "tolerations" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      containers:
        - name: {{ .component }}
          image: {{ $values.image | quote }}
          resources: {{ toJson $values.resources }}
          ports:
            - containerPort: {{ .port }}
          {{- include "chordal.confinedContainer" . | nindent 10 }}
          {{- .container | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: {{ .folder }}}
            - {name: tmp, mountPath: /tmp}
            {{- with .sockets }}
            - {name: tmp, mountPath: {{ . }}}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
      spec: {{- include "chordal.claim" (list $values "ReadWriteOnce") | nindent 8 }}
{{- end }}

{{/* (list VALUES ACCESS_MODE) */}}
{{- define "chordal.claim" -}}
accessModes: [{{ last . }}]
resources:
  requests: {storage: {{ (first .).size }}}
{{- with (first .).storageClass }}
storageClassName: {{ quote . }}
{{- end }}
{{- end }}
