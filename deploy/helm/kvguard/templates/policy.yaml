{{- $name := include "kvguard.name" . }}
{{- $policy := required "give the policy with --set-file policy=FILE" .Values.policy }}
{{- if regexMatch "(?m)^\\s*secret_file\\s*=" $policy }}
{{- fail "remove secret_file from the policy: the pods get the secret as KVGUARD_SECRET" }}
{{- end }}
{{- if not (contains "router_keys" $policy) }}
{{- fail "the policy needs a router's key: run `kvguard key add --router`" }}
{{- end }}
{{- if regexMatch "(?m)^\\s*(usage|event)_log\\s*=\\s*[\"'][^/]" $policy }}
{{- fail "the policy's folder is read-only: give usage_log and event_log absolute paths, on one of replicas.volumeMounts" }}
{{- end }}
# No pod restarts when this changes: each reloads the file. It is kept byte for byte, and so is its fingerprint.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-policy
binaryData:
  kvguard.toml: {{ b64enc $policy }}
  {{- range $file, $text := .Values.files }}
  {{ $file | quote }}: {{ b64enc $text }}
  {{- end }}
{{- if not .Values.secret.existing }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
data:
  secret: {{ required "set secret.existing, or secret.master" .Values.secret.master | trim | b64enc }}
  router-key: {{ required "set secret.existing, or secret.routerKey" .Values.secret.routerKey | trim | b64enc }}
{{- end }}
