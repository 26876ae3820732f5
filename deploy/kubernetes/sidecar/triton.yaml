apiVersion: apps/v1
kind: Deployment
metadata:
  name: shortcue
spec:
  strategy: # a new pod would wait for ever if no GPU is spare
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  template:
    spec:
      # Kubernetes stops a restartable init container last, so Triton outlives the daemon's drain.
      initContainers:
        - name: triton
          restartPolicy: Always
          image: whisper-vllm
          args:
            - tritonserver
            - --model-repository=/models
            - --disable-auto-complete-config
            - --grpc-address=127.0.0.1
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
