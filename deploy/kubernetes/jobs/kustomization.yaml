# The gateway with one daemon, which takes jobs and keeps them on a volume. A store has one owner.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../gateway
  - volume.yaml
patches:
  - target: { kind: Deployment, name: shortcue }
    patch: |
      - { op: replace, path: /spec/replicas, value: 1 }
      - { op: replace, path: /spec/strategy, value: { type: Recreate } }
      - { op: test, path: /spec/template/spec/containers/0/args/1, value: --no-jobs }
      - { op: remove, path: /spec/template/spec/containers/0/args/1 }
      # Or each start would walk the store, and open every file of it to the group.
      - { op: add, path: /spec/template/spec/securityContext/fsGroupChangePolicy, value: OnRootMismatch }
      - { op: test, path: /spec/template/spec/volumes/1/name, value: state }
      - op: replace
        path: /spec/template/spec/volumes/1
        value: { name: state, persistentVolumeClaim: { claimName: shortcue-state } }
