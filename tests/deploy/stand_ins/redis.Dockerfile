FROM debian-root
