"""Serves a pair on a Ray of its own: `ray_serve_app.py CONFIG_AS_JSON PORT`."""

import json
import sys

import ray
from ray import serve
from ray.serve.llm import build_pd_openai_app

if __name__ == "__main__":
    ray.init(
        address="local",
        num_cpus=16,
        include_dashboard=False,
        object_store_memory=100_000_000,
        _node_ip_address="127.0.0.1",
    )
    serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[2])})
    serve.run(build_pd_openai_app(json.loads(sys.argv[1])), blocking=True)
