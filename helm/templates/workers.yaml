{{/* A worker touches these files every second: see chordal_workers/probes.py. */}}
{{- define "chordal.workerProbes" -}}
readinessProbe:
  exec:
    command: [sh, -c, "find /tmp/probes/ready -newermt '10 seconds ago' | grep -q ."]
  periodSeconds: 5
  timeoutSeconds: 3
{{- /* It waits out the longest call, which may hold the GIL. That covers a slow start too. */}}
livenessProbe:
  exec:
    command: [sh, -c, "find /tmp/probes/live -newermt '10 seconds ago' | grep -q ."]
  periodSeconds: 30
  timeoutSeconds: 3
  failureThreshold: {{ add 2 (div .Values.drainSeconds 30) }}
{{- end }}

{{/* (list ROOT COMPONENT ON_ONE_NODE) */}}
{{- define "chordal.workerSpec" -}}
terminationGracePeriodSeconds: {{ int (first .).Values.drainSeconds }}
{{- if last . }}
affinity:
  podAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - topologyKey: kubernetes.io/hostname
        labelSelector:
          matchLabels:
            {{- include "chordal.release" (first .) | nindent 12 }}
            chordal/workspace: "true"
{{- else }}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "chordal.selector" . | nindent 8 }}
{{- end }}
{{- end }}

{{- range $component, $pool := include "chordal.pools" . | fromJson }}
{{- $onOneNode := and $pool.workspace (eq $.Values.workspace.accessMode "ReadWriteOnce") }}
{{- $worker := dict "root" $ "component" $component "values" $pool
  "command" (concat (list "chordal" "worker") $pool.arguments (list "--concurrency" (int $pool.concurrency | toString)))
  "env" "- {name: CHORDAL_PROBES, value: /tmp/probes}"
  "container" (include "chordal.workerProbes" $)
  "spec" (include "chordal.workerSpec" (list $ $component $onOneNode)) }}
{{- if not $.Values.keda.enabled }}
{{- $_ := set $worker "replicas" $pool.replicas }}
{{- end }}
---
{{ include "chordal.deployment" $worker }}
{{- /* Pods that share a node must leave it together, so a budget would block its drain for good. */}}
{{- if not $onOneNode }}
---
{{ include "chordal.budget" (list $ $component) }}
{{- end }}
{{- end }}
