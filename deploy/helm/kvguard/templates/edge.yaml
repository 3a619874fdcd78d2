{{- $name := include "kvguard.name" . }}
{{- $labels := include "kvguard.labels" (list . "edge") }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-nginx
data:
  {{- include "kvguard.nginx" . | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-edge
spec:
  replicas: {{ .Values.edge.count }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/nginx: {{ include "kvguard.nginx" . | sha256sum | quote }}
    spec:
      {{- include "kvguard.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: 120
      containers:
        - name: nginx
          image: {{ .Values.edge.nginxImage | quote }}
          command: [nginx, -c, /etc/fleet/nginx.conf, -e, stderr]
          ports:
            - { name: http, containerPort: 8080 }
          readinessProbe:
            tcpSocket: { port: http }
          livenessProbe:
            tcpSocket: { port: http }
          volumeMounts:
            - { name: nginx, mountPath: /etc/fleet, readOnly: true }
            - { name: scratch, mountPath: /tmp }
          {{- include "kvguard.unprivileged" . | nindent 10 }}
        - name: edge
          image: {{ include "kvguard.image" . }}
          command: [kvguard, edge, --policy, /etc/kvguard/kvguard.toml, --host, 0.0.0.0, --port, "30100"]
          env:
            {{- include "kvguard.masterSecret" . | nindent 12 }}
          ports:
            - { name: edge, containerPort: 30100 }
          readinessProbe:
            httpGet: { path: /health, port: edge }
          livenessProbe:
            httpGet: { path: /health, port: edge }
            initialDelaySeconds: 30
          resources: {{ toJson .Values.edge.resources }}
          volumeMounts:
            - { name: policy, mountPath: /etc/kvguard, readOnly: true }
          {{- include "kvguard.unprivileged" . | nindent 10 }}
      volumes:
        - { name: policy, configMap: { name: {{ $name }}-policy } }
        - { name: nginx, configMap: { name: {{ $name }}-nginx } }
        - { name: scratch, emptyDir: {} }
---
# The one address for tenants.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  type: {{ .Values.edge.service.type }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.edge.service.port }}, targetPort: http }
---
# For `kvguard status --dns`.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-edges
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- $labels | nindent 4 }}
  ports:
    - { name: edge, port: 30100 }
