#!/bin/sh
# Runs a command with no network but its own loopback, because Ray may look for cloud metadata.
set -eu
[ "$(id -u)" = 0 ] || user=--map-root-user
exec unshare ${user:-} --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
