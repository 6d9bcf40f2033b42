#!/bin/bash
# fetch_arm64.sh DIRECTORY PACKAGE... unpacks Debian's arm64 packages and their dependencies as a
# sysroot for QEMU. It needs no root privileges, and does not change the system's package lists.
set -euo pipefail
mkdir -p "$(dirname "$1")"
work=$(mktemp -d "$1.XXXXXX")
trap 'rm -rf "$work"' EXIT
mkdir -p "$work"/{lists/partial,archives/partial,root}
touch "$work/status"
cat > "$work/apt.conf" <<CONF
APT { Architecture "arm64"; Architectures { "arm64"; }; Sandbox::User "$(id -un)"; };
Dir { Cache "$work"; State { Lists "$work/lists"; status "$work/status"; }; };
Acquire::Languages "none";
Debug::NoLocking "true";
CONF
apt-get -c "$work/apt.conf" -qq update
apt-get -c "$work/apt.conf" -qq install --download-only --no-install-recommends "${@:2}"
for package in "$work"/archives/*.deb; do dpkg-deb -x "$package" "$work/root"; done
mv -T "$work/root" "$1" || test -d "$1"
