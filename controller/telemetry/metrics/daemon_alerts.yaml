# The alerts that are the same under every policy. `shortcue rules` puts its job's matcher in place of {JOB}.
- alert: ShortcueDown
  expr: up{JOB} == 0 and on (job, instance) present_over_time(shortcue_ready{JOB}[1d])
  for: 2m
  severity: critical
  summary: "{{ $labels.instance }} cannot be scraped."

- alert: ShortcueNoBackend
  expr: shortcue_replicas_up{JOB} == 0
  for: 2m
  severity: critical
  summary: "{{ $labels.instance }} has no replica to send to{{ with $labels.model }} for {{ . }}{{ end }}."

- alert: ShortcueOverloaded
  expr: shortcue_overloaded_seconds{JOB} > 0
  for: 2m
  severity: warning
  summary: Arrivals at {{ $labels.instance }}{{ with $labels.model }} for {{ . }}{{ end }} have outrun capacity for {{ $value | humanizeDuration }}.

- alert: ShortcueOverflowing
  expr: shortcue_overflow_ratio{JOB} > 0.05
  for: 15m
  severity: warning
  summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} at {{ $labels.instance }} go to another model."

- alert: ShortcueReplicaEjected
  expr: shortcue_replica_up{JOB} == 0
  for: 5m
  severity: warning
  summary: Replica {{ $labels.replica }} is out of use at {{ $labels.instance }}.

- alert: ShortcueReplicaFlapping
  expr: increase(shortcue_replica_ejections_total{JOB}[15m]) >= 3
  for: 1m
  severity: warning
  summary: Replica {{ $labels.replica }} keeps being ejected at {{ $labels.instance }}.

- alert: ShortcuePolicyReloadFailed
  expr: shortcue_policy_last_reload_successful{JOB} == 0
  for: 2m
  severity: warning
  summary: "{{ $labels.instance }} refused its changed policy, and runs on the last good one."

- alert: ShortcueJobsLate
  expr: shortcue_late_jobs{JOB} > 0
  for: 5m
  severity: warning
  summary: "{{ $value }} jobs at {{ $labels.instance }} will end after their due time."
