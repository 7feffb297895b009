#!/bin/sh
# Give a user read access to the RAPL counters, now and after every boot.
set -eu

if [ $# -ne 1 ] || [ "$(id -u)" -ne 0 ]; then
    echo "usage: sudo $0 USER" >&2
    exit 2
fi
id -- "$1" >/dev/null

groupadd --system --force rapl
usermod --append --groups rapl -- "$1"
install -D -m 644 "$(dirname "$0")/70-rapl-access.rules" /etc/udev/rules.d/70-rapl-access.rules
udevadm control --reload
udevadm trigger --subsystem-match=powercap
echo "Log in again as $1, then check with: fsod energy doctor"
