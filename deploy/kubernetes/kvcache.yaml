# InfiniStore and Redis, run by AIBrix's controller, for the two engines with a store.
# Copy the two images of AIBrix's samples/kvcache/infinistore/kvcache.yaml to your
# registry. The controller passes --hint-gid-index, which InfiniStore 0.2.35 rejects.
# It names no RDMA card, and the server's default is mlx5_1.
apiVersion: orchestration.aibrix.ai/v1alpha1
kind: KVCache
metadata:
  name: kvcache
  annotations:
    kvcache.orchestration.aibrix.ai/backend: infinistore
    # It reaches the server only while spec.cache has no template.
    infinistore.kvcache.orchestration.aibrix.ai/link-type: IB
spec:
  cache:
    image: infinistore:v0.2.42-20250506
    replicas: 2
    resources:
      # The server takes nine tenths of this memory at once.
      limits: {cpu: "8", memory: 64Gi, rdma/ib: "1"}
  watcher:
    image: kvcache-watcher:v0.3.0
  metadata:
    redis:
      runtime:
        image: redis:7.4
        replicas: 1
  service:
    type: ClusterIP
    ports:
      - {name: service, port: 12345, targetPort: 12345, protocol: TCP}
      - {name: manage, port: 8088, targetPort: 8088, protocol: TCP}
