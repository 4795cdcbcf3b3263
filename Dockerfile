# The server alone, without a compiler or Python. docs/packages.md says how to build and run it.
# Docker has never built this file; its commands have been run only outside a container.

# ubuntu:24.04 gives an image for the CPU alone.
ARG BUILD_IMAGE=nvidia/cuda:13.0.2-devel-ubuntu24.04

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/root/.cache \
    tarball=$(./run package) && mkdir /unpacked && tar -xzf "$tarball" -C /unpacked --strip-components=1

FROM ubuntu:24.04
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libcurl4 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home katydid \
    && install -d -o katydid /cache
COPY --from=build /unpacked/bin /usr/local/bin
COPY --from=build /unpacked/share/doc /usr/local/share/doc

# NVIDIA's container runtime reads the first, and brings in the driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility HF_HOME=/cache
USER 10001
VOLUME /cache
EXPOSE 30000
ENTRYPOINT ["katydid", "serve", "--host", "0.0.0.0"]
CMD ["--help"]
