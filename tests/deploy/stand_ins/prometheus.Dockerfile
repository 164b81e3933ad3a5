FROM debian-root
RUN install -d -o nobody /prometheus
USER nobody
ENTRYPOINT ["prometheus"]
