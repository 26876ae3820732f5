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
        metric: { name: shortcue_replicas_needed } # summed over the daemons
        target: { type: AverageValue, averageValue: 900m } # Kubernetes ignores an excess of up to a tenth
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 300
