{{- if .Values.networkPolicy.enabled }}
{{- $name := include "kvguard.name" . }}
{{- $edge := include "kvguard.labels" (list . "edge") | fromYaml }}
{{- $router := include "kvguard.labels" (list . "router") | fromYaml }}
{{- $replica := include "kvguard.labels" (list . "replica") | fromYaml }}
{{- $operators := .Values.networkPolicy.operators }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-edge
spec:
  podSelector: { matchLabels: {{ toJson $edge }} }
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson .Values.networkPolicy.tenants }}
      ports: [{ port: 8080 }]
    {{- if $operators }}
    - from: {{ toJson $operators }}
      ports: [{ port: 30100 }]
    {{- end }}
---
# Whoever reaches the router can add a worker of their own, and so be sent prompts.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-router
spec:
  podSelector: { matchLabels: {{ toJson $router }} }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: { matchLabels: {{ toJson $edge }} }
      ports: [{ port: 30200 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-replica
spec:
  podSelector: { matchLabels: {{ toJson $replica }} }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: { matchLabels: {{ toJson $edge }} }
        - podSelector: { matchLabels: {{ toJson $router }} }
        {{- range $operators }}
        - {{ toJson . }}
        {{- end }}
      ports: [{ port: 30000 }]
{{- end }}
