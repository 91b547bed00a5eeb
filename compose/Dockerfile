# One image for every role. From the repository's root:
#   docker build -f compose/Dockerfile -t kvrelay:cpu .
# xpu.yaml and cuda.yaml have the arguments for the GPU images.

# Any Debian or Ubuntu image whose python3 is 3.11 or later, with venv and its headers.
ARG BASE_IMAGE=docker.io/library/python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS system
# The PyTorch build: cpu, xpu or cuda.
ARG DEVICE=cpu
COPY compose/gpu_packages.sh /opt/
RUN sh /opt/gpu_packages.sh "${DEVICE}"

FROM system AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src

# PyTorch comes first, so that a change to the source does not download it again.
ARG DEVICE=cpu
COPY constraints.txt ./
COPY scripts/install_torch.py scripts/
RUN python3 -m venv /opt/kvrelay && /opt/kvrelay/bin/python scripts/install_torch.py "${DEVICE}"

COPY . .
RUN python3 -m venv /opt/tools \
 && /opt/tools/bin/python scripts/list_requirements.py build > tools.txt \
 && /opt/tools/bin/pip install --constraint constraints.txt --requirement tools.txt \
 && PATH="/opt/tools/bin:${PATH}" pip wheel --no-build-isolation --no-deps --wheel-dir wheels . \
 && /opt/kvrelay/bin/pip install --constraint constraints.txt wheels/*.whl

FROM system
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --create-home kvrelay \
 && install -d -o kvrelay -g kvrelay /models /kv-store /run/kvrelay/secret /run/kvrelay/claims
COPY --from=build /opt/kvrelay /opt/kvrelay
COPY compose/health.py /opt/kvrelay/
# Intel's driver caches compiled kernels only in a folder that exists, so it gets the volume's root.
ENV PATH="/opt/kvrelay/bin:${PATH}" \
    HF_HOME=/models/huggingface \
    KVRELAY_CACHE_DIR=/models/packed \
    KVRELAY_HOST=0.0.0.0 \
    NEO_CACHE_DIR=/models \
    TRITON_CACHE_DIR=/models/triton
USER 10001:10001
WORKDIR /home/kvrelay
ENTRYPOINT ["kvrelay"]
