{{- $name := include "kvguard.name" . }}
{{- $labels := include "kvguard.labels" (list . "replica") }}
{{- if not .Values.replicas.args }}
{{- fail "set replicas.args to the flags of `kvguard serve`, with --model-path" }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}-replica
spec:
  serviceName: {{ $name }}-replicas
  replicas: {{ .Values.replicas.count }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "kvguard.pod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.replicas.nodeSelector }}
      tolerations: {{ toJson .Values.replicas.tolerations }}
      terminationGracePeriodSeconds: 120
      containers:
        - name: sglang
          image: {{ include "kvguard.image" . }}
          command: [kvguard, serve, --policy, /etc/kvguard/kvguard.toml, --host, 0.0.0.0, --port, "30000"]
          args: {{ toStrings .Values.replicas.args | toJson }}
          env:
            {{- include "kvguard.masterSecret" . | nindent 12 }}
            {{- range .Values.replicas.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - { name: http, containerPort: 30000 }
          startupProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 10
            failureThreshold: {{ div .Values.replicas.startSeconds 10 }}
          readinessProbe:
            httpGet: { path: /ready, port: http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 60
            timeoutSeconds: 30
            failureThreshold: 5
          resources: {{ toJson .Values.replicas.resources }}
          volumeMounts:
            - { name: policy, mountPath: /etc/kvguard, readOnly: true }
            - { name: shm, mountPath: /dev/shm }
            {{- range .Values.replicas.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - { name: policy, configMap: { name: {{ $name }}-policy } }
        - { name: shm, emptyDir: { medium: Memory } }
        {{- range .Values.replicas.volumes }}
        - {{ toJson . }}
        {{- end }}
---
# For `kvguard purge --dns`. It names pods that are not ready too, so that a receipt shows them as missed.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-replicas
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- $labels | nindent 4 }}
  ports:
    - { name: http, port: 30000 }
{{- range until (int .Values.replicas.count) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-replica-{{ . }}
spec:
  selector:
    {{- $labels | nindent 4 }}
    statefulset.kubernetes.io/pod-name: {{ $name }}-replica-{{ . }}
  ports:
    - { name: http, port: 30000 }
{{- end }}
