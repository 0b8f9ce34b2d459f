# For the CPU, or for NVIDIA GPUs with --build-arg DEVICE=cuda. See docs/deployment.md.
ARG DEVICE=cpu

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/*
COPY constraints.txt /opt/

# torch gets a layer of its own, which a change to the source does not build again.
FROM base AS cpu
ARG TORCH_INDEX
RUN pip install -c /opt/constraints.txt ${TORCH_INDEX:+--no-deps --index-url $TORCH_INDEX} torch
ENV EXTRAS=otlp,video

# Triton builds its launchers with a C compiler as it runs.
FROM base AS cuda
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN pip install -c /opt/constraints.txt torch
ENV EXTRAS=otlp,video,cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM ${DEVICE}
COPY pyproject.toml README.md LICENSE /opt/source/
COPY ninelives /opt/source/ninelives
RUN pip install -c /opt/constraints.txt "/opt/source[${EXTRAS}]" \
    && useradd --uid 10001 --user-group --home-dir /cache --no-create-home ninelives \
    && install -d -o ninelives -g ninelives /cache

# Downloads, compiled kernels, Triton's cache and stored responses all go under this one folder.
ENV HOME=/cache XDG_CACHE_HOME=/cache XDG_STATE_HOME=/cache/state
# With this, the server listens on every address if it has a key, and otherwise asks for one or for --host.
ENV NINELIVES_IN_CONTAINER=1
VOLUME /cache
WORKDIR /cache
USER 10001:10001
EXPOSE 8000

# tini hands SIGTERM to the host alone, which drains, and reaps what a killed worker leaves.
ENTRYPOINT ["tini", "--", "ninelives"]
CMD ["serve", "HuggingFaceTB/SmolLM2-360M-Instruct"]
