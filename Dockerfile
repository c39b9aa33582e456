# Both are Debian or Ubuntu, of one release, since the binary links the system's libc and hwloc.
ARG BUILDER_IMAGE=rust:1.95-slim-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim

# A builder that already has /usr/local/bin/creel compiles nothing.
FROM ${BUILDER_IMAGE} AS builder
ARG DEBIAN_FRONTEND=noninteractive
RUN test -x /usr/local/bin/creel || { \
        apt-get update && \
        apt-get install -y --no-install-recommends gcc libc6-dev libhwloc-dev libudev-dev pkg-config; \
    }
WORKDIR /src
COPY . .
RUN test -x /usr/local/bin/creel || { \
        cargo build --locked --release -p creel && \
        install -s target/release/creel /usr/local/bin/creel && \
        rm -r target; \
    }

FROM ${RUNTIME_IMAGE}
ARG DEBIAN_FRONTEND=noninteractive
# Certificates are for https: files, curl for health checks, and python3 for the example and its tasks.
RUN apt-get update && \
    apt-get install -y --no-install-recommends ca-certificates curl libhwloc15 libudev1 python3 && \
    rm -rf /var/lib/apt/lists/* && \
    useradd --system --user-group --home-dir /var/lib/creel creel && \
    install -d -o creel -g creel /var/lib/creel /var/lib/creel-join
COPY --from=builder /usr/local/bin/creel /usr/local/bin/creel
COPY docker/as-admin /usr/local/bin/
COPY examples /usr/share/creel/examples
COPY client/python /usr/share/creel/client/python
# COPY keeps the checkout's modes, which a strict umask closes to other accounts.
RUN chmod -R a+rX /usr/share/creel && chmod 755 /usr/local/bin/as-admin
USER creel
EXPOSE 8088 8042
CMD ["creel", "rm", "--data-dir=/var/lib/creel", "--listen=0.0.0.0:8088"]
