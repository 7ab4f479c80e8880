# shellcheck shell=sh
echo "guest: ready"
