# The image for Vertex AI and GKE. Experiment files travel with each job, so build it again only
# when the package changes.
#
#   docker build --build-arg ACCELERATOR=tpu --tag IMAGE --push .

FROM python:3.12-slim

# cuda, tpu or cpu
ARG ACCELERATOR=cuda

RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/unistream
COPY pyproject.toml README.md ./
COPY unistream_jax unistream_jax
RUN if [ "$ACCELERATOR" = cpu ]; then extras=gcs; else extras="gcs,$ACCELERATOR"; fi \
    && pip install --no-cache-dir ".[$extras]"

# GKE and Vertex AI mount the NVIDIA driver's libraries here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PYTHONUNBUFFERED=1

# As process 1, Python would ignore a SIGTERM that comes before training has set its handler.
ENTRYPOINT ["tini", "--", "python", "-m", "unistream_jax.cluster.container"]
