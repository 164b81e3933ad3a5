#!/bin/sh
# fetch.sh FOLDER: puts a Docker engine, and one root file system with the programs of every image that Compose
# pulls, into FOLDER. All comes from Debian's packages, for machines that reach no image registry.
set -eu
mkdir -p "$1"
cd "$1"

if [ ! -d engine ]; then
    apt-get download docker.io containerd runc tini
    for package in *.deb; do dpkg --extract "$package" engine.part; done
    rm ./*.deb
    mv engine.part engine
fi
if [ ! -e root.tar ]; then
    # shellcheck disable=SC2016 # mmdebstrap gives the hook its $1
    mmdebstrap --variant=essential --format=tar \
        --include=passwd,mawk,python3-venv,python3-pip,haproxy,redis-server,prometheus,postgresql,wget,libstdc++6,libnuma1 \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
        --customize-hook='rm "$1"/usr/lib/python3*/EXTERNALLY-MANAGED' \
        "$(. /etc/os-release && echo "$VERSION_CODENAME")" root.part
    mv root.part root.tar
fi
