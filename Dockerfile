# vLLM with the stagewise patches, Ray and NIXL. See docs/image.md.
ARG BASE_IMAGE=vllm/vllm-openai:v0.36.0
FROM ${BASE_IMAGE} AS patched

# The command that runs the base's Python, looked up on its PATH.
ARG PYTHON=python3
# For a fork or a nightly: the release whose patches to use. It is `apply --vllm`.
ARG VLLM=

RUN --mount=type=bind,target=/tmp/stagewise \
    "${PYTHON}" -B /tmp/stagewise/deploy/image/install.py "${VLLM}"

# `--target dynamo` and `--target ray-serve` each add that front end.
FROM patched AS dynamo

ARG PYTHON=python3

RUN --mount=type=bind,target=/tmp/stagewise \
    "${PYTHON}" -B /tmp/stagewise/deploy/image/install_front_end.py dynamo

FROM patched AS ray-serve

ARG PYTHON=python3

RUN --mount=type=bind,target=/tmp/stagewise \
    "${PYTHON}" -B /tmp/stagewise/deploy/image/install_front_end.py ray-serve

# `--target store` adds AIBrix and InfiniStore, in a Python 3.12 of their own.
FROM patched AS store

ARG PYTHON=python3
ARG STORE_PYTHON=python3.12
ENV VLLM_AIBRIX_PYTHON=/opt/stagewise-store/bin/python

RUN --mount=type=bind,target=/tmp/stagewise \
    "${PYTHON}" -B /tmp/stagewise/deploy/image/install_store.py "${STORE_PYTHON}"

# The last stage is the default.
FROM patched
