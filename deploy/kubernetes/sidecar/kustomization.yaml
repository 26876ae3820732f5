# One daemon and one Triton in each pod.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - autoscaler.yaml
patches:
  - path: triton.yaml
  - target: { kind: Deployment, name: shortcue }
    patch: |
      - { op: add, path: /spec/template/spec/containers/0/args/-, value: "--triton=127.0.0.1:8001" }
