# The makers' vLLM image, with the add-on installed beside vLLM. Build from the repository's root.
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0
FROM ${VLLM_IMAGE}
USER 0
COPY pyproject.toml constraints.txt /source/
COPY router /source/router
COPY workers /source/workers
# What the image has stays, since vLLM pins it. What it lacks gets the versions that the tests ran with.
RUN touch /source/README.md \
 && python3 -m pip list --format freeze \
  | awk -F== '{ name = tolower($1); gsub(/[._]/, "-", name) } NR == FNR { has[name]; next } !(name in has)' \
    - /source/constraints.txt >/source/lacking.txt \
 && python3 -m pip install --no-cache-dir --constraint /source/lacking.txt /source
# NIXL moves KV between workers.
RUN python3 -m pip show --quiet nixl || python3 -m pip install --no-cache-dir --no-deps nixl==1.5.1 nixl-cu13==1.5.1
# The router image has the same user, since both write to the model cache.
# OpenShift runs a pod as any user of group 0, and torch needs USER where that user has no name.
RUN useradd --uid 10001 warmroute \
 && install -d -o warmroute -g 0 -m 775 /home/warmroute /models /gpu-claims
COPY deploy/claim-gpus.sh deploy/count-gpus.sh /usr/local/bin/
ENV USER=warmroute HOME=/home/warmroute HF_HOME=/models VLLM_CACHE_ROOT=/models/vllm
WORKDIR /home/warmroute
USER 10001
EXPOSE 8000
ENTRYPOINT ["warmroute"]
