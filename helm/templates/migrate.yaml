{{- /*
After the release's other objects, since it needs the bundled servers and the new project files.
Workers don't wait for it, so `--wait` can't deadlock: the first to start migrates too. It loads the
capability code as the default pool does, but sees no workspace.
*/}}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "chordal.metadata" (list . "migrate") | nindent 2 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade,post-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    {{- include "chordal.pod" (dict "root" . "component" "migrate"
      "values" (omit .Values.pools.capabilities "workspace")
      "command" (list "chordal" "migrate" "--wait" "600")
      "spec" "restartPolicy: Never") | nindent 4 }}
