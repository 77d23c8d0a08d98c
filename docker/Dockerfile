# Built from the project's root. `docker/base-images` makes stand-ins for these where no registry can be reached.
ARG RUST_IMAGE=rust:1.95-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim
ARG POSTGRES_IMAGE=postgres:17-bookworm

FROM ${RUST_IMAGE} AS build
WORKDIR /keyway
# The dependencies get a layer of their own, which a change to the source keeps.
COPY Cargo.toml Cargo.lock ./
RUN mkdir src benches && touch src/lib.rs \
    && for bench in $(sed -n '/^\[\[bench\]\]/{n;s/name = "\(.*\)"/\1/p}' Cargo.toml); do touch "benches/$bench.rs"; done \
    && cargo build --profile dist --locked --lib
COPY src src
RUN touch src/lib.rs && cargo build --profile dist --locked && strip target/dist/keyway

# For operators' commands: `keyway machine add` needs a pg_dump that is as new as the machines.
FROM ${POSTGRES_IMAGE} AS tools
COPY --from=build /keyway/target/dist/keyway /usr/local/bin/
ENV KEYWAY_CONFIG=/etc/keyway/keyway.toml
USER postgres
ENTRYPOINT ["keyway"]

FROM ${RUNTIME_IMAGE} AS proxy
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /keyway/target/dist/keyway /usr/local/bin/
ENV KEYWAY_CONFIG=/etc/keyway/keyway.toml
USER 65532:65532
EXPOSE 6432 9432
HEALTHCHECK --interval=2s --timeout=3s --start-period=30s CMD ["bash", "-c", \
    "exec 3<>/dev/tcp/127.0.0.1/9432 && printf 'GET /readyz HTTP/1.0\\r\\n\\r\\n' >&3 && head -n 1 <&3 | grep -q ' 200 '"]
ENTRYPOINT ["keyway"]
CMD ["serve"]
