# docker build --target cpu  --tag hornbeam:cpu  .    (the default)
# docker build --target cuda --tag hornbeam:cuda .

FROM debian:bookworm-slim AS python
# numba's threads need libgomp.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libgomp1 python3 \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/hornbeam/bin:$PATH


FROM python AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv \
    && python3 -m venv /opt/hornbeam
ENV PIP_NO_CACHE_DIR=1
# Debian's pip 23.0.1 rejects PyTorch's index, over the spelling of typing_extensions.
RUN pip install --upgrade 'pip>=24'
WORKDIR /src
COPY constraints.txt ./


# torch comes first, so that a change to the source does not download it again.
FROM build AS build-cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --constraint constraints.txt --index-url "$TORCH_INDEX" torch
COPY . .
RUN pip install --constraint constraints.txt '.[lora]'


# PyPI's torch brings the CUDA libraries and Triton. The host supplies the driver.
FROM build AS build-cuda
RUN pip install --constraint constraints.txt torch
COPY . .
RUN pip install --constraint constraints.txt '.[lora]'


FROM python AS runtime
RUN useradd --uid 10001 --user-group --home-dir /data hornbeam \
    && install --directory --owner hornbeam --group hornbeam /data
# Models and compiled kernels go to /data, so the rest of the file system can be read-only.
ENV HF_HOME=/data/huggingface \
    NUMBA_CACHE_DIR=/data/numba \
    TRITON_CACHE_DIR=/data/triton \
    HORNBEAM_HOST=0.0.0.0 \
    HORNBEAM_PORT=8000
VOLUME /data
WORKDIR /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=15m \
    CMD python -c "import http.client, os; \
c = http.client.HTTPConnection('127.0.0.1', int(os.environ['HORNBEAM_PORT'])); \
c.request('GET', '/ready'); exit(c.getresponse().status != 200)"
ENTRYPOINT ["hornbeam"]
CMD ["serve"]


FROM runtime AS cuda
# Triton compiles a C launcher for each kernel at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build-cuda /opt/hornbeam /opt/hornbeam
# Some clusters mount the driver in /usr/local/nvidia. Without a GPU, stop rather than crawl.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    HORNBEAM_DEVICE=cuda
USER 10001:10001


FROM runtime AS cpu
COPY --from=build-cpu /opt/hornbeam /opt/hornbeam
USER 10001:10001
