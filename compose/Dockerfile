# Two images, built from the top of the checkout:
#   docker build -f compose/Dockerfile --target servers -t coordinator-servers .
#   docker build -f compose/Dockerfile --target service -t coordinator-service .
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS servers
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        etcd-server etcd-client zookeeper postgresql redis-server \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/usr/lib/postgresql/15/bin:/usr/local/bin:/usr/bin:/bin
COPY compose/serve /usr/local/bin/serve
RUN install --directory --owner nobody /data
USER nobody
VOLUME /data

FROM ${BASE} AS service
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/bin:/bin
COPY pyproject.toml README.md /src/
COPY coordinator /src/coordinator
COPY backends /src/backends
RUN pip install --no-cache-dir '/src[postgres,redis,prometheus]'
COPY examples/billing /opt/billing
USER nobody
CMD ["python", "/opt/billing/service.py"]
