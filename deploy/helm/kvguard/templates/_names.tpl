{{/* Short enough for a StatefulSet's revision label. */}}
{{- define "kvguard.name" -}}
{{ .Release.Name | trunc 40 | trimSuffix "-" }}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "kvguard.labels" -}}
app.kubernetes.io/name: kvguard
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "kvguard.image" -}}
{{ required "set image to one built from deploy/Dockerfile" .Values.image | quote }}
{{- end }}

{{- define "kvguard.secretName" -}}
{{ .Values.secret.existing | default (include "kvguard.name" .) }}
{{- end }}

{{- define "kvguard.masterSecret" -}}
- name: KVGUARD_SECRET
  valueFrom:
    secretKeyRef: { name: {{ include "kvguard.secretName" . }}, key: secret }
{{- end }}

{{- define "kvguard.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end }}

{{- define "kvguard.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 101
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
  seccompProfile: { type: RuntimeDefault }
{{- end }}

{{/* nginx resolves names once, so each replica has a Service, whose address outlives its pod. */}}
{{- define "kvguard.upstreams" -}}
{{- $name := include "kvguard.name" . -}}
upstream kvguard_edge { server 127.0.0.1:30100 max_fails=0; keepalive 64; }
upstream kvguard_router { server {{ $name }}-router:30200 max_fails=0; }
upstream kvguard_replicas {
    hash $kvguard_routing_key consistent;
    {{- range until (int .Values.replicas.count) }}
    server {{ $name }}-replica-{{ . }}:30000 max_fails=0;
    {{- end }}
}
{{- end }}

{{- define "kvguard.nginx" -}}
kvguard-upstreams.conf: |
  {{- include "kvguard.upstreams" . | nindent 2 }}
fleet.conf: |
  {{- .Files.Get "files/nginx.conf" | replace "listen 127.0.0.1:8080;" "listen 8080;" | nindent 2 }}
nginx.conf: |
  daemon off;
  pid /tmp/nginx.pid;
  worker_processes 2;
  events { worker_connections 8192; }
  http {
      access_log /dev/stdout;
      {{- range list "client_body" "proxy" "fastcgi" "uwsgi" "scgi" }}
      {{ . }}_temp_path /tmp/{{ . }};
      {{- end }}
      include fleet.conf;
  }
{{- end }}
