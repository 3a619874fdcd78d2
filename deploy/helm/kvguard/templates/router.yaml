{{- $name := include "kvguard.name" . }}
{{- $labels := include "kvguard.labels" (list . "router") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-router
spec:
  # A router keeps its table of routing keys in memory, so two would send one key to two replicas.
  replicas: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "kvguard.pod" . | nindent 6 }}
      containers:
        - name: router
          image: {{ include "kvguard.image" . }}
          command: [python3, -m, {{ .Values.router.module }}.launch_router, --host, 0.0.0.0, --port, "30200"]
          # No value changes these: any policy that reads the prompt would leak.
          args: [
            --policy, manual, --assignment-mode, min_group, --history-backend, none,
            --disable-circuit-breaker, --disable-retries, --health-check-endpoint, /ready,
            --health-check-interval-secs, "2", --health-failure-threshold, "2"
          ]
          env:
            # Or the router asks the model hub for a tokenizer, which it does not need.
            - { name: HF_ENDPOINT, value: "http://127.0.0.1:30200" }
            # sglang-router imports SGLang, which wants a user's name and a place for caches.
            - { name: USER, value: router }
            - { name: HOME, value: /tmp }
          volumeMounts:
            - { name: scratch, mountPath: /tmp }
          ports:
            - { name: http, containerPort: 30200 }
          readinessProbe:
            httpGet: { path: /readiness, port: http }
          livenessProbe:
            httpGet: { path: /liveness, port: http }
            initialDelaySeconds: 30
          resources: {{ toJson .Values.router.resources }}
          {{- include "kvguard.unprivileged" . | nindent 10 }}
        - name: register
          image: {{ include "kvguard.image" . }}
          command: [kvguard, register, --router, "http://127.0.0.1:30200", --every, "10"]
          args:
            {{- range until (int .Values.replicas.count) }}
            - --url=http://{{ $name }}-replica-{{ . }}:30000
            {{- end }}
          env:
            - name: KVGUARD_ROUTER_KEY
              valueFrom:
                secretKeyRef: { name: {{ include "kvguard.secretName" . }}, key: router-key }
          {{- include "kvguard.unprivileged" . | nindent 10 }}
      volumes:
        - { name: scratch, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-router
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - { name: http, port: 30200 }
