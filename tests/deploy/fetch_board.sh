#!/bin/bash
# Builds DIRECTORY/kernel and DIRECTORY/root.cpio, an arm64 Linux with only BusyBox and Dropbear,
# from Debian's packages. It needs no root, and keeps its package lists separate from the system's.
set -euo pipefail
directory=$(realpath -m "$1")
mkdir -p "$(dirname "$directory")"
staging=$(mktemp -d "$directory.XXXXXX")
trap 'rm -rf "$staging"' EXIT
cd "$staging"

mkdir -p lists/partial cache unpacked root/{bin,lib,modules} done
touch status
options=(-o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Acquire::Languages=none
    -o Dir::State::Lists="$staging/lists" -o Dir::State::status="$staging/status"
    -o Dir::Cache="$staging/cache" -o APT::Sandbox::User="$(id -un)")
apt-get "${options[@]}" -qq update
kernel=$(apt-cache "${options[@]}" depends linux-image-cloud-arm64 | awk '/Depends: linux-image/ {print $2}')
apt-get "${options[@]}" -qq download "$kernel" busybox-static dropbear-bin \
    libc6 libcrypt1 libgmp10 libtomcrypt1 libtommath1 zlib1g
for package in *.deb; do dpkg-deb -x "$package" unpacked; done

copy_unpacked() {
    local destination=$1 name
    for name in "${@:2}"; do
        cp -L "$(find unpacked -name "$name" -xtype f -not -path '*/share/*' -print -quit)" "$destination"
    done
}
copy_unpacked done/kernel 'vmlinuz-*'
copy_unpacked root/bin busybox dropbear dropbearkey
copy_unpacked root/lib ld-linux-aarch64.so.1 libc.so.6 libcrypt.so.1 libgmp.so.10 \
    libtomcrypt.so.1 libtommath.so.1 libz.so.1
for module in {virtio,virtio_ring,virtio_mmio,failover,net_failover,virtio_net}.ko; do
    # From Debian 13 on, modules are compressed, and some of these are built into the kernel.
    find unpacked -name "$module.xz" -exec unxz {} +
    grep -rq --include=modules.builtin "/$module\$" unpacked || copy_unpacked root/modules "$module"
done
(cd root && find . | cpio --quiet -o -H newc -R 0:0) > done/root.cpio
mv -T done "$directory"
