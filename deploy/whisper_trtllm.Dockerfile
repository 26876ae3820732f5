# Triton with Whisper on TensorRT-LLM. Build it from the repository's root; docs/backends.md has the rest.
#
# Whisper came to the LLM API in TensorRT-LLM 1.3, and NVIDIA's Triton images up to 26.07 have 1.2.1. So
# Triton is copied into TensorRT-LLM's own image, as NVIDIA's Dockerfile.multi has done. The two must come from one
# monthly release, here 26.08, to share their CUDA and their Python 3.12.
ARG TRTLLM_IMAGE=nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc29
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:26.08-py3

FROM ${TRITON_IMAGE} AS triton
# Gather the system libraries that Triton links to, but for the driver's, which come from the host.
RUN mkdir /linked && cd /opt/tritonserver \
    && ldd bin/tritonserver lib/*.so backends/python/*.so backends/python/triton_python_backend_stub \
    | awk '$3 ~ "^/" && $3 !~ "^/opt/tritonserver" && $1 !~ "^lib(cuda|nvidia-.*)[.]so" { print $3 }' \
    | sort -u | xargs cp -L -t /linked

FROM ${TRTLLM_IMAGE} AS layout
COPY deploy/lay-out /src/deploy/lay-out
COPY triton_models /src/triton_models
RUN sh /src/deploy/lay-out whisper_trtllm /models

FROM ${TRTLLM_IMAGE}
COPY --from=triton /opt/tritonserver/bin /opt/tritonserver/bin
COPY --from=triton /opt/tritonserver/lib /opt/tritonserver/lib
COPY --from=triton /opt/tritonserver/backends/python /opt/tritonserver/backends/python
COPY --from=triton /linked /opt/tritonserver/linked
# Named to come last, so that a gathered library is used only where this image has none.
RUN printf '%s\n' /opt/tritonserver/lib /opt/tritonserver/linked >/etc/ld.so.conf.d/zz-triton.conf && ldconfig
ENV PATH=/opt/tritonserver/bin:${PATH}
COPY --from=layout /models /models

# Weights and compiled kernels go under HOME. Open MPI, which starts the engine's worker, refuses root.
RUN useradd --uid 10001 --create-home --home-dir /cache whisper
ENV HOME=/cache TRTLLM_NO_USAGE_STATS=1
# Open MPI 5 may hang in a container while it looks for a fast network, which one worker does not need.
ENV OMPI_MCA_pml=ob1
USER whisper
WORKDIR /cache

EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --start-period=60m \
    CMD ["curl", "--fail", "--silent", "--noproxy", "*", "http://127.0.0.1:8000/v2/models/whisper_trtllm/ready"]
# GPU metrics need all of DCGM, which stays behind in Triton's image.
CMD ["tritonserver", "--model-repository=/models", "--disable-auto-complete-config", "--allow-gpu-metrics=false"]
