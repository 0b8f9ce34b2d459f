# Two servers behind two routers. docs/deployment.md says how to use it, and why the probes are as they are.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ninelives
spec:
  replicas: 2
  serviceName: ninelives-servers
  podManagementPolicy: Parallel  # they start together, and are still upgraded one at a time
  selector:
    matchLabels: {app: ninelives}
  template:
    metadata:
      labels: {app: ninelives}
    spec:
      terminationGracePeriodSeconds: 140  # the drain, and time to exit
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch  # or each start would open the stored responses to the group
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
          readinessProbe:  # it paces an upgrade; the routers ask for themselves
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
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
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
  volumeClaimTemplates:  # the model, its kernels and the stored responses outlive the pod
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: ninelives-servers
spec:
  clusterIP: None  # its name stands for every server's address
  publishNotReadyAddresses: true  # a router sees sooner than DNS does that a server is ready
  selector: {app: ninelives}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ninelives-router
spec:
  replicas: 2
  selector:
    matchLabels: {app: ninelives-router}
  template:
    metadata:
      labels: {app: ninelives-router}
    spec:
      terminationGracePeriodSeconds: 620  # the pause before SIGTERM, the drain, and time to exit
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: ninelives:0.1.0
          args:
            - route
            - http://ninelives-servers:8000
            - --port=8000
            - --shutdown-timeout=600  # its calls can go nowhere else, and it is cheap to keep
            - --host-memory-budget=512M
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: ninelives, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:  # never /ready: with no server up, calls must still come in, and wait
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:  # SIGTERM refuses new calls, so the Service must stop sending them first
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: ninelives
spec:
  selector: {app: ninelives-router}
  ports:
    - {name: http, port: 8000, targetPort: http}
