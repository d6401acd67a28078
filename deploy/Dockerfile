# From the repository's root: docker build -f deploy/Dockerfile -t stream-knn:0.3.0 .

FROM python:3.14-slim-bookworm AS base

FROM base AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
# Left alone, hnswlib is built for the builder's own CPU, and crashes on a lesser one.
ENV HNSWLIB_NO_NATIVE=1 PIP_NO_BINARY=hnswlib PIP_NO_CACHE_DIR=1
RUN python -m venv /opt/stream-knn
WORKDIR /src
COPY LICENSE README.md pyproject.toml ./
COPY stream_knn stream_knn
RUN /opt/stream-knn/bin/pip install '.[avro]'
# The portable hnswlib has only SSE, so launch.py prefers this second build where it can run.
RUN if [ "$(uname -m)" = x86_64 ]; then \
      CPPFLAGS=-march=x86-64-v3 /opt/stream-knn/bin/pip install --no-deps \
        --target /opt/stream-knn/x86-64-v3 "$(/opt/stream-knn/bin/pip freeze | grep '^hnswlib==')"; \
    fi
COPY deploy/image /opt/stream-knn/image
RUN /opt/stream-knn/bin/python /opt/stream-knn/image/kernels.py compile

FROM base
COPY --from=build /opt/stream-knn /opt/stream-knn
RUN useradd --uid 10001 --user-group --no-create-home stream-knn \
    && install -d -o 10001 -g 10001 /var/lib/stream-knn \
    && ln -s /opt/stream-knn/image/launch.py /usr/local/bin/stream-knn
ENV NUMBA_CACHE_DIR=/tmp/kernels \
    STREAM_KNN_HTTP=0.0.0.0:8080 \
    STREAM_KNN_STATE_DIR=/var/lib/stream-knn/state
USER 10001:10001
WORKDIR /var/lib/stream-knn
# The build fails here if a container would have to compile.
RUN /opt/stream-knn/bin/python /opt/stream-knn/image/kernels.py check && rm -r /tmp/kernels
VOLUME /var/lib/stream-knn
EXPOSE 8080
ENTRYPOINT ["stream-knn"]
CMD ["--help"]
