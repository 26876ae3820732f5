# Values for the prometheus-adapter Helm chart, which gives both autoscalers their metric.
rules:
  custom: # for the sidecar
    - seriesQuery: shortcue_replicas_needed{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: { resource: namespace }
          pod: { resource: pod }
      metricsQuery: max by (<<.GroupBy>>) (<<.Series>>{<<.LabelMatchers>>})
  external: # for the gateway; a pod that two jobs scrape counts once
    - seriesQuery: shortcue_replicas_needed{namespace!=""}
      resources:
        overrides:
          namespace: { resource: namespace }
      metricsQuery: sum(max by (pod) (<<.Series>>{<<.LabelMatchers>>}))
