# Prefill and decode at TP2 x PP2 each, behind vllm-router. Clients call the Service "router".
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
spec:
  selector:
    matchLabels: {app: prefill}
  template:
    metadata:
      labels: {app: prefill}
    spec:
      containers:
        - name: vllm
          image: vllm-stagewise:v0.36.0
          args:
            - /models/Llama-3.1-70B-Instruct
            - --served-model-name=llama
            - --tensor-parallel-size=2
            - --pipeline-parallel-size=2
            - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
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
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  selector:
    matchLabels: {app: decode}
  template:
    metadata:
      labels: {app: decode}
    spec:
      containers:
        - name: vllm
          image: vllm-stagewise:v0.36.0
          args:
            - /models/Llama-3.1-70B-Instruct
            - --served-model-name=llama
            - --tensor-parallel-size=2
            - --pipeline-parallel-size=2
            - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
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
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  selector:
    matchLabels: {app: router}
  template:
    metadata:
      labels: {app: router}
    spec:
      containers:
        - name: router
          image: python:3.12-slim
          command: [sh, -c, 'pip install vllm-router==0.1.17 && exec vllm-router "$@"', router]
          args:
            - --vllm-pd-disaggregation
            - --prefill=http://prefill:8000
            - --decode=http://decode:8000
            - --policy=round_robin
            - --worker-startup-timeout-secs=1800
            - --host=0.0.0.0
            - --port=8000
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
