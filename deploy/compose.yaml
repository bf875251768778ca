# Prefill and decode at TP2 x PP2 each on one host with eight GPUs, behind vllm-router.
# Run `MODELS=FOLDER docker compose up`. Clients call port 8000.
x-engine: &engine
  image: vllm-stagewise:v0.36.0
  ipc: host
  cap_add: [IPC_LOCK]
  ulimits: {memlock: -1}
  volumes:
    - ${MODELS:?Set MODELS to the folder that holds Llama-3.1-70B-Instruct}:/models:ro

services:
  prefill:
    <<: *engine
    command:
      - /models/Llama-3.1-70B-Instruct
      - --served-model-name=llama
      - --tensor-parallel-size=2
      - --pipeline-parallel-size=2
      - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
    environment:
      VLLM_NIXL_SIDE_CHANNEL_HOST: prefill
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, capabilities: [gpu], device_ids: ["0", "1", "2", "3"]}

  decode:
    <<: *engine
    command:
      - /models/Llama-3.1-70B-Instruct
      - --served-model-name=llama
      - --tensor-parallel-size=2
      - --pipeline-parallel-size=2
      - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
    environment:
      VLLM_NIXL_SIDE_CHANNEL_HOST: decode
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, capabilities: [gpu], device_ids: ["4", "5", "6", "7"]}

  router:
    image: python:3.12-slim
    entrypoint: [sh, -c, 'pip install vllm-router==0.1.17 && exec vllm-router "$$@"', router]
    command:
      - --vllm-pd-disaggregation
      - --prefill=http://prefill:8000
      - --decode=http://decode:8000
      - --policy=round_robin
      - --worker-startup-timeout-secs=1800
      - --host=0.0.0.0
      - --port=8000
    ports: ["8000:8000"]
    depends_on: [prefill, decode]
