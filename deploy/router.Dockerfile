# The router, and the simulated worker. Build from the repository's root.
FROM python:3.12-slim AS build
# For example: --build-arg EXTRAS=harmony,mistral,otel
ARG EXTRAS=
# The dependencies come first, with empty packages, so that a change of our source does not install them again.
COPY pyproject.toml constraints.txt /source/
RUN cd /source && mkdir -p router/warmroute workers/warmroute_workers && touch README.md \
 && python3 -m venv /opt/warmroute \
 && /opt/warmroute/bin/pip install --no-cache-dir --constraint constraints.txt ".[kubernetes${EXTRAS:+,$EXTRAS}]"
COPY router /source/router
COPY workers /source/workers
RUN /opt/warmroute/bin/pip install --no-cache-dir --no-deps --force-reinstall /source

FROM python:3.12-slim
# The worker image has the same user, since both write to the model cache.
RUN useradd --uid 10001 --create-home warmroute \
 && install -d -o warmroute -g 0 -m 775 /models
COPY --from=build /opt/warmroute /opt/warmroute
ENV PATH=/opt/warmroute/bin:$PATH HF_HOME=/models
USER 10001
EXPOSE 8000
ENTRYPOINT ["warmroute"]
