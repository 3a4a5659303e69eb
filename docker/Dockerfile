# docker build -f docker/Dockerfile -t linearard .
# For CPUs, add: --build-arg BASE=debian:bookworm-slim --build-arg EXTRAS=ray,s3
# CUDA 13 needs an NVIDIA driver of version 580 or later on the host.
ARG BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04
FROM ${BASE}

# Triton builds its launchers with gcc at run time, and KubeRay's probes call wget.
# Without the RDMA libraries, NCCL falls back to TCP between nodes and does not say so.
# The distribution's packages follow the base, which is an argument, so they cannot be pinned here.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates gcc libc6-dev python3-dev python3-venv wget \
        ibverbs-providers ibverbs-utils libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && useradd --create-home --uid 10001 trainer \
    && install -d -o trainer /app/runs /shared
ENV PATH=/opt/venv/bin:${PATH} RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
WORKDIR /app

COPY constraints.txt ./
RUN pip install --no-cache-dir --constraint constraints.txt torch==2.13.0

ARG EXTRAS=ray,s3,flash
COPY pyproject.toml README.md ./
COPY ds_configs ds_configs
COPY launch launch
COPY linearard_dist linearard_dist
RUN pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

USER 10001
CMD ["linearard", "--help"]
