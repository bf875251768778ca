# vLLM with the stagewise patches, Ray and NIXL. See docs/image.md.
ARG BASE_IMAGE=vllm/vllm-openai:v0.35.0
FROM ${BASE_IMAGE}

# The command that runs the base's Python, looked up on its PATH.
ARG PYTHON=python3

RUN --mount=type=bind,target=/tmp/stagewise \
    "${PYTHON}" -B /tmp/stagewise/deploy/image/install.py
