# Prometheus alert rules for kvguard. docs/operating.md describes the metrics.
groups:
  - name: kvguard
    rules:
      - alert: KvguardPageViolation
        expr: sum by (instance, kind) (increase(kvguard_violations_total[10m])) > 0
        labels: { severity: critical }
        annotations:
          summary: A request on {{ $labels.instance }} failed its page check ({{ $labels.kind }})
          description: Unless violations are only logged, kvguard ended the request. Find the incident in the event log, and follow docs/incidents.md.

      - alert: KvguardPolicyNotInForce
        expr: kvguard_policy_failing == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} refused its changed policy file"
          description: Only what the file tightens, such as a revoked key, is in force, and a restart may fail. /kvguard/status names the cause.

      - alert: KvguardGuardSilent
        expr: kvguard_guard_active == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The schedulers of {{ $labels.instance }} do not answer kvguard
          description: A scheduler is stuck or overloaded. Keys and revocations still work; purges wait.

      - alert: KvguardMissing
        expr: absent(kvguard_guard_active)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No server reports kvguard's metrics
          description: The scrape fails, its metrics key was revoked, or the servers run without kvguard.

      - alert: KvguardStorageTampered
        expr: increase(kvguard_storage_rejects_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Stored pages failed authentication on {{ $labels.instance }}
          description: Each was treated as a miss. Something has damaged or changed the storage tier.

      - alert: KvguardReservationBroken
        expr: increase(kvguard_reservations_broken_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} evicted from within a tenant's reservation"
          description: The pool is too small for the reservations beside the running requests.

      - alert: KvguardViolationsOnlyLogged
        expr: kvguard_violations_only_logged == 1
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.instance }} runs with on_violation = "log"'
          description: A request that reads another's page is reported, but still answered. docs/rollout.md has the next step.

      - alert: KvguardAnonymousAllowed
        expr: kvguard_anonymous_allowed == 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} serves requests without a key"
          description: They all share the anonymous tenant's cache. docs/rollout.md has the next step.

      - alert: KvguardUsageNotWritten
        expr: kvguard_usage_lines_waiting > 0 or increase(kvguard_usage_lines_lost_total[10m]) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot write its usage log"
          description: Requests are still served, and their lines wait in memory. Make room on the disk before you restart.

      - alert: KvguardTokenKeysFailing
        expr: kvguard_jwt_keys_failing == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot read the identity provider's keys"
          description: Known keys stay valid for 24 hours, and new ones do not work. /kvguard/status names the cause.

      - alert: KvguardPageChecksOff
        expr: kvguard_page_checks_enabled == 0
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.instance }} runs with check_pages = false"
          description: Namespaces hold, but a request that reads another's page would go unnoticed.

      - alert: KvguardManyBadKeys
        expr: sum by (instance) (rate(kvguard_refusals_total{reason=~"unknown_key|token_invalid|identity_hook"}[5m])) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps refusing keys"
          description: A client still uses a revoked key, somebody is guessing, or the identity hook fails.
