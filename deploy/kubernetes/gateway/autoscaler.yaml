# Needs a metrics adapter; ../prometheus-adapter.yaml has the rule.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: triton
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: triton }
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric: { name: shortcue_backlog_seconds }
        target: { type: Value, value: "1" } # the backlog is already divided among the replicas
  behavior:
    scaleUp: # a model takes minutes to load, and the backlog grows meanwhile
      stabilizationWindowSeconds: 30
      policies:
        - { type: Pods, value: 2, periodSeconds: 180 }
    scaleDown: # the backlog is near 0 at any load below capacity, so it cannot tell how many to drop
      stabilizationWindowSeconds: 900
      policies:
        - { type: Pods, value: 1, periodSeconds: 900 }
