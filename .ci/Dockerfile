# Run the tests: docker build --file .ci/Dockerfile .
# This is no stage of the main Dockerfile, since Docker without BuildKit builds unused stages too.

ARG BASE=docker.io/library/debian:12-slim

FROM ${BASE}
WORKDIR /nbuild
COPY . .
ARG PYTEST_FLAGS
RUN .ci/run
