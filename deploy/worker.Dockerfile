# The makers' vLLM image, with the add-on installed beside vLLM. Build from the repository's root.
ARG VLLM_IMAGE=vllm/vllm-openai:v0.35.0
FROM ${VLLM_IMAGE}
USER 0
COPY pyproject.toml README.md /source/
COPY router /source/router
COPY workers /source/workers
# The router image has the same user, since both write to the model cache.
RUN python3 -m pip install --no-cache-dir /source \
 && useradd --uid 10001 --create-home warmroute \
 && install -d -o warmroute /models /gpu-claims
COPY deploy/claim-gpus.sh /usr/local/bin/claim-gpus.sh
ENV HOME=/home/warmroute HF_HOME=/models VLLM_CACHE_ROOT=/models/vllm
WORKDIR /home/warmroute
USER 10001
EXPOSE 8000
ENTRYPOINT ["warmroute"]
