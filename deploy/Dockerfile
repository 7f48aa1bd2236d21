# From the repository's root: docker build -f deploy/Dockerfile -t metasrv:0.1.0 .

ARG RUST_IMAGE=rust:1.95-slim-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${RUST_IMAGE} AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libprotobuf-dev protobuf-compiler \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --locked --release --features etcd --package metasrv --bin metasrv \
    && install --strip target/release/metasrv /metasrv

FROM ${BASE_IMAGE}
# curl is for health checks and openssl for metasrv-credentials. A new volume takes the owner of its folder here.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl openssl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --no-log-init --home-dir /data --shell /usr/sbin/nologin metasrv \
    && install --directory --owner 65532 --mode 700 /data /credentials /credentials/authority /credentials/server \
        /credentials/datanode /credentials/etcd /credentials/admin /credentials/writer /credentials/reader \
        /credentials/prometheus /etc/secrets
COPY deploy/credentials /usr/local/bin/metasrv-credentials
COPY --from=build /metasrv /usr/local/bin/metasrv
USER 65532
WORKDIR /data
EXPOSE 3002 3003 4000 4001
ENTRYPOINT ["metasrv"]
CMD ["--help"]
