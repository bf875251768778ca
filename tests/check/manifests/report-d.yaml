# The shape of aibrix#1493. A comment names the findings expected on its line.
apiVersion: orchestration.aibrix.ai/v1alpha1
kind: RayClusterFleet
metadata: {name: deepseek}
spec:
  template:
    spec:
      headGroupSpec:
        template:
          spec:
            containers:
              - name: head
                image: vllm/vllm-openai:v0.10.0 # no-connector p2p-probe
                command: [/bin/bash, -lc, --]
                args:
                  - |
                    ulimit -n 65536
                    pip install ray[default] # different-packages
                    eval "$KUBERAY_GEN_RAY_START_CMD" &
                    until curl --fail http://127.0.0.1:8265 >/dev/null 2>&1; do
                      echo "vllm serve waits for Ray ($(date))"; sleep 2
                    done
                    vllm serve /models/DeepSeek-V3 --trust-remote-code \
                      --tensor-parallel-size 2 --pipeline-parallel-size 8 \
                      --distributed-executor-backend ray \
                      --kv-transfer-config '{"kv_connector": "AIBrixOffloadingConnectorV1Type1", "kv_role": "kv_both"}'
                env:
                  - {name: AIBRIX_KV_CACHE_OL_L1_CACHE_ENABLED, value: "0"} # head-only-variables
                  - {name: AIBRIX_KV_CACHE_OL_L2_CACHE_BACKEND, value: infinistore}
                resources:
                  limits: {nvidia.com/gpu: 8}
      workerGroupSpecs:
        - groupName: workers
          replicas: 1
          template:
            spec:
              containers:
                - name: worker
                  image: vllm/vllm-openai:v0.10.0
                  command: [/bin/bash, -lc, 'eval "$KUBERAY_GEN_RAY_START_CMD"']
                  resources:
                    limits: {nvidia.com/gpu: 8}
---
apiVersion: orchestration.aibrix.ai/v1alpha1
kind: KVCache
metadata:
  name: kvcache
  annotations:
    infinistore.kvcache.orchestration.aibrix.ai/link-type: IB
spec:
  cache:
    template:
      spec:
        containers:
          - name: server # store-template
            image: aibrix/infinistore:20250502
