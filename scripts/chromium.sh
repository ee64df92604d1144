#!/bin/sh
# Makes sure of a Chromium, for the test of the example page. Only root's is installed for it.
set -eu
command -v chromium >/dev/null && exit
if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    echo "make tools needs chromium on PATH: install your system's package" >&2
    exit 1
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium
