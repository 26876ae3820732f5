apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: triton }
  strategy: # a new pod would wait for ever if no GPU is spare
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: triton }
    spec:
      terminationGracePeriodSeconds: 80 # the preStop pause, and Triton's own 30 s
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: triton
          image: whisper-vllm
          args: [tritonserver, --model-repository=/models, --disable-auto-complete-config]
          env:
            - { name: SHORTCUE_WEIGHTS, value: openai/whisper-large-v3 }
          startupProbe: # the first start downloads the weights
            httpGet: { path: /v2/health/ready, port: 8000 }
            periodSeconds: 5
            failureThreshold: 720
          livenessProbe: # Triton stays live when the engine has died, and only a restart brings that back
            httpGet: { path: /v2/models/whisper_vllm/ready, port: 8000 }
            periodSeconds: 10
            timeoutSeconds: 6
          readinessProbe:
            httpGet: { path: /v2/models/whisper_vllm/ready, port: 8000 }
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            preStop: # it stays in DNS caches for up to 30 s, and is sent windows until then
              sleep: { seconds: 40 }
          ports:
            - { name: grpc, containerPort: 8001 }
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { nvidia.com/gpu: 1 }
          securityContext:
            runAsUser: 1000 # triton-server
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: cache
          emptyDir: {}
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 4Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: triton
spec:
  clusterIP: None # its name gives every ready pod's address, and each becomes a replica
  selector: { app.kubernetes.io/name: triton }
  ports:
    - { name: grpc, port: 8001, targetPort: grpc }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: triton
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: triton }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: triton
spec: # Triton takes no key, so only the daemons may reach it
  podSelector:
    matchLabels: { app.kubernetes.io/name: triton }
  policyTypes: [Ingress]
  ingress:
    - ports:
        - { port: 8001 }
      from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: shortcue }
