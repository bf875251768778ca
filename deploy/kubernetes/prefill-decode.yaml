# Two prefill and two decode engines at TP2 x PP2, behind vllm-router. Clients call the
# Service "router". docs/upgrading.md says how an engine is replaced without a failed request.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
spec:
  replicas: 2
  # One at a time, and with no spare GPUs.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: prefill}
  template:
    metadata:
      labels: {app: prefill}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      # Longer than preStop and --shutdown-timeout together.
      terminationGracePeriodSeconds: 135
      containers:
        - name: vllm
          image: vllm-stagewise:v0.36.0
          args:
            - /models/Llama-3.1-70B-Instruct
            - --served-model-name=llama
            - --tensor-parallel-size=2
            - --pipeline-parallel-size=2
            - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
            - --shutdown-timeout=120
          lifecycle:
            # The router needs a moment to hear that this pod is leaving.
            preStop:
              sleep: {seconds: 5}
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - containerPort: 8000
          startupProbe:
            httpGet: {path: /health, port: 8000}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          resources:
            limits: {nvidia.com/gpu: "4", rdma/ib: "1"}
          securityContext:
            capabilities: {add: [IPC_LOCK]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models}
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: prefill
spec:
  selector: {app: prefill}
  ports:
    - {name: http, port: 8000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: prefill
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: prefill}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  replicas: 2
  # One at a time, and with no spare GPUs.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: decode}
  template:
    metadata:
      labels: {app: decode}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      # Longer than preStop and --shutdown-timeout together.
      terminationGracePeriodSeconds: 160
      containers:
        - name: vllm
          image: vllm-stagewise:v0.36.0
          args:
            - /models/Llama-3.1-70B-Instruct
            - --served-model-name=llama
            - --tensor-parallel-size=2
            - --pipeline-parallel-size=2
            - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
            - --shutdown-timeout=120
          lifecycle:
            # The router may have chosen this pod for a request whose prefill still runs.
            preStop:
              sleep: {seconds: 30}
          ports:
            - containerPort: 8000
          startupProbe:
            httpGet: {path: /health, port: 8000}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          resources:
            limits: {nvidia.com/gpu: "4", rdma/ib: "1"}
          securityContext:
            capabilities: {add: [IPC_LOCK]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models}
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: decode
spec:
  selector: {app: decode}
  ports:
    - {name: http, port: 8000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: decode
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: decode}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: router
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: router}
---
# The router finds the engines' pods by their labels.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: router
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: router}
subjects:
  - {kind: ServiceAccount, name: router}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  replicas: 2
  selector:
    matchLabels: {app: router}
  template:
    metadata:
      labels: {app: router}
    spec:
      serviceAccountName: router
      terminationGracePeriodSeconds: 160
      containers:
        - name: router
          image: python:3.12-slim
          command: [sh, -c, 'pip install vllm-router==0.1.17 && exec vllm-router "$@"', router]
          args:
            - --vllm-pd-disaggregation
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=8000
            - --prefill-selector=app=prefill
            - --decode-selector=app=decode
            - --policy=round_robin
            - --worker-startup-timeout-secs=1800
            - --host=0.0.0.0
            - --port=8000
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          ports:
            - containerPort: 8000
          readinessProbe:
            httpGet: {path: /health, port: 8000}
---
apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector: {app: router}
  ports:
    - {name: http, port: 8000}
