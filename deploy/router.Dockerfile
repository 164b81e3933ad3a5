# The router, and the simulated worker. Build from the repository's root.
FROM python:3.12-slim AS build
# For example: --build-arg EXTRAS=harmony,mistral,otel
ARG EXTRAS=
COPY pyproject.toml README.md constraints.txt /source/
COPY router /source/router
COPY workers /source/workers
RUN python3 -m venv /opt/warmroute \
 && /opt/warmroute/bin/pip install --no-cache-dir --constraint /source/constraints.txt \
    "/source[kubernetes${EXTRAS:+,$EXTRAS}]"

FROM python:3.12-slim
# The worker image has the same user, since both write to the model cache.
RUN useradd --uid 10001 --create-home warmroute \
 && install -d -o warmroute /models
COPY --from=build /opt/warmroute /opt/warmroute
ENV PATH=/opt/warmroute/bin:$PATH HF_HOME=/models
USER 10001
EXPOSE 8000
ENTRYPOINT ["warmroute"]
