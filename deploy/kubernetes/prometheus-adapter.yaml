# Values for the prometheus-adapter Helm chart, which gives both autoscalers their metric.
rules:
  custom: # for the sidecar
    - seriesQuery: shortcue_backlog_seconds{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: { resource: namespace }
          pod: { resource: pod }
      metricsQuery: avg by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
  external: # for the gateway
    - seriesQuery: shortcue_backlog_seconds{namespace!=""}
      resources:
        overrides:
          namespace: { resource: namespace }
      metricsQuery: avg(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
