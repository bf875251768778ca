# DeepSeek-V3 at TP2 x PP8 on two Ray nodes, with the store of kvcache.yaml.
apiVersion: orchestration.aibrix.ai/v1alpha1
kind: RayClusterFleet
metadata:
  name: deepseek
spec:
  replicas: 1
  selector:
    matchLabels: {app: deepseek}
  template:
    metadata:
      labels: {app: deepseek}
      annotations:
        ray.io/overwrite-container-cmd: "true"
    spec:
      headGroupSpec:
        rayStartParams: {dashboard-host: 0.0.0.0}
        template:
          metadata:
            labels: {app: deepseek, role: head}
          spec:
            containers:
              - name: head
                image: vllm-stagewise:v0.36.0-store
                command: [bash, -c]
                args:
                  - |
                    ulimit -n 65536
                    eval "$KUBERAY_GEN_RAY_START_CMD" &
                    until ray status 2>/dev/null | grep -q '/16.0 GPU'; do sleep 5; done
                    exec vllm serve /models/DeepSeek-V3 --served-model-name deepseek \
                      --tensor-parallel-size 2 --pipeline-parallel-size 8 \
                      --distributed-executor-backend ray \
                      --kv-transfer-config '{"kv_connector": "AIBrixOffloadingConnector", "kv_role": "kv_both"}'
                # The workers get these from the head.
                env:
                  - {name: AIBRIX_KV_CACHE_OL_L1_CACHE_ENABLED, value: "0"}
                  - {name: AIBRIX_KV_CACHE_OL_L2_CACHE_BACKEND, value: infinistore}
                  - {name: AIBRIX_KV_CACHE_OL_INFINISTORE_CONNECTION_TYPE, value: RDMA}
                  - {name: AIBRIX_KV_CACHE_OL_INFINISTORE_LINK_TYPE, value: IB}
                  - {name: AIBRIX_KV_CACHE_OL_META_SERVICE_BACKEND, value: redis}
                  - {name: AIBRIX_KV_CACHE_OL_META_SERVICE_URL, value: "redis://kvcache-redis:6379"}
                  - {name: AIBRIX_KV_CACHE_OL_META_SERVICE_CLUSTER_META_KEY, value: kvcache_nodes}
                ports:
                  - {name: gcs-server, containerPort: 6379}
                  - {name: dashboard, containerPort: 8265}
                  - {name: serve, containerPort: 8000}
                # Without probes, KubeRay adds ones that need wget, which the image lacks.
                startupProbe:
                  httpGet: {path: /health, port: 8000}
                  periodSeconds: 10
                  failureThreshold: 360
                readinessProbe:
                  httpGet: {path: /health, port: 8000}
                livenessProbe: &raylet
                  httpGet: {path: /api/local_raylet_healthz, port: 52365}
                  timeoutSeconds: 5
                  failureThreshold: 60
                resources:
                  limits: {cpu: "32", memory: 512Gi, nvidia.com/gpu: "8", rdma/ib: "1"}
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
      workerGroupSpecs:
        - groupName: workers
          replicas: 1
          minReplicas: 1
          maxReplicas: 1
          rayStartParams: {}
          template:
            metadata:
              labels: {app: deepseek}
            spec:
              containers:
                - name: worker
                  image: vllm-stagewise:v0.36.0-store
                  command: [bash, -c]
                  args: ['ulimit -n 65536; eval "$KUBERAY_GEN_RAY_START_CMD"']
                  readinessProbe: *raylet
                  livenessProbe: *raylet
                  resources:
                    limits: {cpu: "32", memory: 512Gi, nvidia.com/gpu: "8", rdma/ib: "1"}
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
  name: deepseek
spec:
  selector: {app: deepseek, role: head}
  ports:
    - {name: http, port: 8000}
