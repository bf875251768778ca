# The shape of aibrix#1240. A comment names the findings expected on its line.
apiVersion: apps/v1
kind: Deployment
metadata: {name: llama}
spec:
  template:
    spec:
      containers:
        - name: vllm # shared-memory
          image: vllm/vllm-openai:v0.36.0 # no-connector
          command:
            - python3
            - -m
            - vllm.entrypoints.openai.api_server
            - --uvicorn-log-level
            - warning
            - --model
            - meta-llama/Llama-3.1-70B-Instruct
            - --disable-log-requests
            - --disable-fastapi-docs
            - --swap-space # rejected-flag
            - "0"
            - --no-enable-chunked-prefill
            - --max-model-len
            - "12800"
            - --tensor-parallel-size
            - "4"
            - --kv-transfer-config
            - '{"kv_connector": "AIBrixOffloadingConnector", "kv_role": "kv_both"}'
          env:
            - {name: VLLM_USE_V1, value: "0"} # ignored-variable
            - {name: AIBRIX_KV_CACHE_OL_L2_CACHE_BACKEND, value: infinistore}
          startupProbe:
            httpGet: {path: /health, port: 8000} # start-time
            failureThreshold: 30
            periodSeconds: 5
          resources:
            limits: {nvidia.com/gpu: "4"}
          volumeMounts:
            - {name: model-hostpath, mountPath: /models} # unused-volume
      volumes:
        - name: model-hostpath
          hostPath: {path: /data/models}
