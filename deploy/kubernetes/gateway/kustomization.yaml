# Two daemons, each in front of all the Triton pods.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - triton.yaml
  - autoscaler.yaml
patches:
  - target: { kind: Deployment, name: shortcue }
    patch: |
      - { op: add, path: /spec/template/spec/containers/0/args/-, value: "--triton=triton:8001" }
      - { op: add, path: /spec/replicas, value: 2 }
      - op: add
        path: /spec/template/spec/topologySpreadConstraints
        value:
          - maxSkew: 1
            topologyKey: kubernetes.io/hostname
            whenUnsatisfiable: ScheduleAnyway
            labelSelector:
              matchLabels: { app.kubernetes.io/name: shortcue }
