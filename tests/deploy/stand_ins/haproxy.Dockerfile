FROM debian-root
USER haproxy
