apiVersion: apps/v1
kind: Deployment
metadata:
  name: shortcue
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: shortcue }
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: shortcue }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8080" }
    spec:
      # The preStop pause, then --drain, then time for the last replies and a sidecar's exit.
      terminationGracePeriodSeconds: 50
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set SHORTCUE_ variables
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: shortcue
          image: shortcue
          # A job on a disk that goes with its pod would be lost. ../jobs has a volume, and takes them.
          args: [serve, --no-jobs, --host=0.0.0.0, --policy=/etc/shortcue/policy.yaml, --drain=25]
          ports:
            - { name: http, containerPort: 8080 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe: # never /readyz: a restart would lose the queue, and mend no backend
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          lifecycle:
            preStop: # requests keep coming until every node has dropped the endpoint
              sleep: { seconds: 10 }
          resources: # policy.yaml's bounds are sized to these
            requests: { cpu: "1", memory: 4Gi, ephemeral-storage: 8Gi }
            limits: { memory: 4Gi }
          securityContext:
            runAsUser: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: policy, mountPath: /etc/shortcue, readOnly: true } # a subPath would never be updated
            - { name: state, mountPath: /data }
            - { name: spool, mountPath: /tmp }
      volumes:
        - name: policy
          configMap: { name: shortcue-policy }
        - name: state
          emptyDir: {}
        - name: spool
          emptyDir: {}
