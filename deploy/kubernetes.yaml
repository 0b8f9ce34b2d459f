# One server behind a Service. docs/deployment.md says how to use it, and why the probes are as they are.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ninelives
spec:
  replicas: 1
  progressDeadlineSeconds: 4200  # past the start-up probe's hour
  selector:
    matchLabels: {app: ninelives}
  template:
    metadata:
      labels: {app: ninelives}
    spec:
      terminationGracePeriodSeconds: 140  # the pause before SIGTERM, the drain, and time to exit
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: ninelives
          image: ninelives:0.1.0  # built from the Dockerfile, and pushed where the cluster can pull it
          args:
            - serve
            - HuggingFaceTB/SmolLM2-360M-Instruct
            - --port=8000
            - --shutdown-timeout=120
          env:
            - name: VLLM_API_KEY  # without a key, the server refuses to start
              valueFrom:
                secretKeyRef: {name: ninelives, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:  # /health is 503 until the model has loaded
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 720
          livenessProbe:  # never /ready, which is 503 while a worker is replaced
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:  # SIGTERM refuses new calls, so the Service must stop sending them first
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: "2", memory: 6Gi}
            limits: {memory: 6Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}  # for ranks on several GPUs
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: ninelives
spec:
  selector: {app: ninelives}
  ports:
    - {name: http, port: 8000, targetPort: http}
