# DeepSeek-V3's prefill and decode at TP8 x PP2, each on two nodes, behind vllm-router.
# Clients call the Service "deepseek-router". To serve during an update, raise both `replicas`.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: deepseek-prefill
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata:
        labels: {app: deepseek-prefill, role: leader}
        annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
      spec:
        terminationGracePeriodSeconds: 135
        containers:
          - name: vllm
            image: vllm-stagewise:v0.36.0
            args:
              - /models/DeepSeek-V3
              - --served-model-name=deepseek
              - --tensor-parallel-size=8
              - --pipeline-parallel-size=2
              - --nnodes=2
              - --node-rank=0
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
              - --shutdown-timeout=120
            lifecycle:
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
              failureThreshold: 360
            readinessProbe:
              httpGet: {path: /health, port: 8000}
            resources: &resources
              limits: {nvidia.com/gpu: "8", rdma/ib: "1"}
            securityContext: &security
              capabilities: {add: [IPC_LOCK]}
            volumeMounts: &mounts
              - {name: models, mountPath: /models, readOnly: true}
              - {name: shm, mountPath: /dev/shm}
        volumes: &volumes
          - name: models
            persistentVolumeClaim: {claimName: models}
          - name: shm
            emptyDir: {medium: Memory}
    workerTemplate:
      spec:
        terminationGracePeriodSeconds: 160
        containers:
          - name: vllm
            image: vllm-stagewise:v0.36.0
            args:
              - /models/DeepSeek-V3
              - --served-model-name=deepseek
              - --tensor-parallel-size=8
              - --pipeline-parallel-size=2
              - --nnodes=2
              - --node-rank=1
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
              - --headless
            lifecycle:
              # A worker must stay while its leader drains.
              preStop:
                sleep: {seconds: 125}
            resources: *resources
            securityContext: *security
            volumeMounts: *mounts
        volumes: *volumes
---
# LeaderWorkerSet makes a Service of its own name, for all of its pods.
apiVersion: v1
kind: Service
metadata:
  name: deepseek-prefill-leader
spec:
  selector: {app: deepseek-prefill, role: leader}
  ports:
    - {name: http, port: 8000}
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: deepseek-decode
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata:
        labels: {app: deepseek-decode, role: leader}
        annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
      spec:
        terminationGracePeriodSeconds: 160
        containers:
          - name: vllm
            image: vllm-stagewise:v0.36.0
            args:
              - /models/DeepSeek-V3
              - --served-model-name=deepseek
              - --tensor-parallel-size=8
              - --pipeline-parallel-size=2
              - --nnodes=2
              - --node-rank=0
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
              - --shutdown-timeout=120
            lifecycle:
              preStop:
                sleep: {seconds: 30}
            env:
              - name: VLLM_NIXL_SIDE_CHANNEL_HOST
                valueFrom:
                  fieldRef: {fieldPath: status.podIP}
            ports:
              - containerPort: 8000
            startupProbe:
              httpGet: {path: /health, port: 8000}
              periodSeconds: 10
              failureThreshold: 360
            readinessProbe:
              httpGet: {path: /health, port: 8000}
            resources: &resources
              limits: {nvidia.com/gpu: "8", rdma/ib: "1"}
            securityContext: &security
              capabilities: {add: [IPC_LOCK]}
            volumeMounts: &mounts
              - {name: models, mountPath: /models, readOnly: true}
              - {name: shm, mountPath: /dev/shm}
        volumes: &volumes
          - name: models
            persistentVolumeClaim: {claimName: models}
          - name: shm
            emptyDir: {medium: Memory}
    workerTemplate:
      spec:
        terminationGracePeriodSeconds: 160
        containers:
          - name: vllm
            image: vllm-stagewise:v0.36.0
            args:
              - /models/DeepSeek-V3
              - --served-model-name=deepseek
              - --tensor-parallel-size=8
              - --pipeline-parallel-size=2
              - --nnodes=2
              - --node-rank=1
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
              - --headless
            lifecycle:
              # A worker must stay while its leader drains.
              preStop:
                sleep: {seconds: 150}
            resources: *resources
            securityContext: *security
            volumeMounts: *mounts
        volumes: *volumes
---
# LeaderWorkerSet makes a Service of its own name, for all of its pods.
apiVersion: v1
kind: Service
metadata:
  name: deepseek-decode-leader
spec:
  selector: {app: deepseek-decode, role: leader}
  ports:
    - {name: http, port: 8000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: deepseek-router
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: deepseek-router}
---
# The router finds the engines' pods by their labels.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: deepseek-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: deepseek-router
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: deepseek-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: deepseek-router}
subjects:
  - {kind: ServiceAccount, name: deepseek-router}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: deepseek-router
spec:
  replicas: 2
  selector:
    matchLabels: {app: deepseek-router}
  template:
    metadata:
      labels: {app: deepseek-router}
    spec:
      serviceAccountName: deepseek-router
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
            - --prefill-selector=app=deepseek-prefill
            - --decode-selector=app=deepseek-decode
            - --policy=round_robin
            - --worker-startup-timeout-secs=3600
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
  name: deepseek-router
spec:
  selector: {app: deepseek-router}
  ports:
    - {name: http, port: 8000}
