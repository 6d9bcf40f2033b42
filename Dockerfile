# Build and verify the model in this folder:
#   docker build -t nbuild PATH/TO/NBUILD
#   docker run --rm --user "$(id -u):$(id -g)" -v "$PWD:/model" -e TARGET=rpi5 nbuild
# It needs no BuildKit. .ci/Dockerfile runs the tests.
# With buildah, add --ulimit nofile=4096:4096: zig builds its C library with over 1024 files open.

ARG BASE=docker.io/library/debian:12-slim

FROM ${BASE} AS python
COPY scripts/install-packages /usr/local/bin/
RUN install-packages python3 && rm -rf /var/lib/apt/lists/* /var/cache/apt

FROM python AS install
RUN install-packages python3-pip python3-venv qemu-user-static
COPY . /nbuild
# Half of zig's library serves systems that nbuild does not compile for.
RUN python3 -m venv --without-pip /opt/nbuild \
    && pip --python /opt/nbuild/bin/python install --no-cache-dir /nbuild \
    && cd /opt/nbuild/lib/python3*/site-packages/ziglang/lib \
    && rm -rf libcxx libcxxabi libtsan libc/mingw libc/wasi libc/darwin \
    && find libc/include -mindepth 1 -maxdepth 1 \
        ! -name 'aarch64-linux-*' ! -name 'x86*-linux-*' ! -name any-linux-any \
        ! -name generic-glibc ! -name generic-musl -exec rm -rf {} +

FROM python
COPY --from=install /opt/nbuild /opt/nbuild
COPY --from=install /usr/bin/qemu-aarch64-static /usr/local/bin/qemu-aarch64
ENV PATH=/opt/nbuild/bin:$PATH XDG_CACHE_HOME=/var/cache/nbuild
# The first build compiles a C library, which every container would otherwise do again.
COPY examples/digits/digits.onnx /tmp/
RUN nbuild /tmp/digits.onnx --target aarch64 --backends ref --out /tmp/out \
    && nbuild verify /tmp/out \
    && rm -r /tmp/out /tmp/digits.onnx \
    && chmod -R a+rwX "$XDG_CACHE_HOME"
WORKDIR /model
CMD ["sh", "-ec", "[ -e nbuild.toml ] || : ${TARGET:=aarch64}; nbuild build ${TARGET:+--target \"$TARGET\"} --out out; nbuild verify out"]
