# Llama 70B at TP4 on one node, with the store of kvcache.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llama
spec:
  selector:
    matchLabels: {app: llama}
  template:
    metadata:
      labels: {app: llama}
    spec:
      containers:
        - name: vllm
          image: vllm-stagewise:v0.36.0-store
          args:
            - /models/Llama-3.1-70B-Instruct
            - --served-model-name=llama
            - --tensor-parallel-size=4
            - --max-model-len=12800
            - '--kv-transfer-config={"kv_connector": "AIBrixOffloadingConnector", "kv_role": "kv_both"}'
          env:
            - {name: AIBRIX_KV_CACHE_OL_L1_CACHE_ENABLED, value: "0"}
            - {name: AIBRIX_KV_CACHE_OL_L2_CACHE_BACKEND, value: infinistore}
            - {name: AIBRIX_KV_CACHE_OL_INFINISTORE_CONNECTION_TYPE, value: RDMA}
            - {name: AIBRIX_KV_CACHE_OL_INFINISTORE_LINK_TYPE, value: IB}
            - {name: AIBRIX_KV_CACHE_OL_META_SERVICE_BACKEND, value: redis}
            - {name: AIBRIX_KV_CACHE_OL_META_SERVICE_URL, value: "redis://kvcache-redis:6379"}
            - {name: AIBRIX_KV_CACHE_OL_META_SERVICE_CLUSTER_META_KEY, value: kvcache_nodes}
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
  name: llama
spec:
  selector: {app: llama}
  ports:
    - {name: http, port: 8000}
