# shellcheck shell=bash
# Builds the guest's kernel and root image in the cache. Needs support/cache.sh.

dependency_of() { # PACKAGE NAME_PREFIX
    private_apt apt-cache depends "$1" |
        awk -v prefix="$2" '$1 == "Depends:" && index($2, prefix) == 1 { print $2 }'
}

# Debian's kernel leaves siw out, so it is built from Debian's own source package.
build_siw() { # VERSION
    local headers=linux-headers-$1 common=linux-headers-${1%-amd64}-common
    unpack_packages headers "$headers" "$common" "$(dependency_of "$headers" linux-kbuild)"
    sed -i "s| /usr/src| $PWD/headers/usr/src|" "headers/usr/src/$headers/Makefile"
    download_packages source linux-source-6.12
    mkdir siw
    dpkg-deb --fsys-tarfile source/*.deb | tar -xO ./usr/src/linux-source-6.12.tar.xz |
        xz -dc -T0 | tar -x -C siw --strip-components=5 linux-source-6.12/drivers/infiniband/sw/siw
    env -u MAKEFLAGS make -s -j "$(nproc)" -C "headers/usr/src/$headers" M="$PWD/siw" \
        CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= modules
    strip --strip-debug -o "root/lib/modules/$1/kernel/siw.ko" siw/siw.ko
    rm -r headers source siw
}

# Unpacking a module and checking its signature and type information are slow under emulation,
# so for the modules that tests use they are done away with here.
lighten_modules() { # VERSION
    (
        cd "root/lib/modules/$1/kernel" || exit
        rm -r sound drivers/{gpu,media,iio,usb,net/wireless,net/ethernet,infiniband/hw}
        find arch crypto lib net/{9p,core,sched,sunrpc} fs/{9p,configfs,ext4,jbd2,netfs,nfs*} \
            fs/{lockd,overlayfs,xfs,mbcache*} drivers/{block,infiniband,md,nvme,target,virtio} \
            drivers/scsi/{device_handler,*.xz} drivers/net/*.xz -name '*.ko.xz' -print0 |
            while read -rd '' module; do
                xz -d "$module"
                objcopy --remove-section=.BTF "${module%.xz}"
            done
    )
}

# QEMU boots the bare ELF file seconds sooner than the compressed one.
extract_kernel() { # BZIMAGE
    local setup_sectors payload_offset payload_bytes
    setup_sectors=$(od -An -tu1 -j $((0x1f1)) -N1 "$1")
    read -r payload_offset payload_bytes < <(od -An -tu4 -j $((0x248)) -N8 "$1")
    # The payload's last four bytes are its unpacked size.
    dd if="$1" iflag=skip_bytes,count_bytes bs=1M status=none count=$((payload_bytes - 4)) \
        skip=$(((setup_sectors + 1) * 512 + payload_offset)) | "$PWD/tools/usr/bin/zstd" -dc >vmlinux
}

pack_initramfs() { # VERSION
    local order=10 module
    mkdir -p initramfs/{bin,dev,modules,image,host,ram,root}
    cp tools/bin/busybox initramfs/bin/
    while read -r module; do
        cp "$module" "initramfs/modules/$((order++)).ko"
    done < <(modprobe -d root -S "$1" -a --show-depends crc32c_intel virtio_blk ext4 \
        9pnet_virtio 9p overlay | awk '$1 == "insmod" && !seen[$2]++ { print $2 }')
    (cd initramfs && find . | cpio --quiet -o -H newc -R 0:0) >initramfs.cpio
    rm -r initramfs
}

build_kernel() {
    local image version
    update_package_lists
    image=$(dependency_of linux-image-6.12-amd64 linux-image)
    version=${image#linux-image-}
    unpack_packages root "$image"
    unpack_packages tools busybox-static zstd
    extract_kernel "root/boot/vmlinuz-$version"
    build_siw "$version"
    lighten_modules "$version"
    depmod -b root "$version"
    pack_initramfs "$version"
    mv root/usr/lib/modules .
    rm -r root tools
}

build_root() { # KERNEL_DIRECTORY PACKAGE_LIST
    local names
    update_package_lists
    mapfile -t names < <(grep -v '^#' "$2")
    packages_needed /dev/null "${names[@]}" >packages
    mapfile -t names <packages
    unpack_packages root "${names[@]}"
    cp -al "$1/modules" root/usr/lib/
    # Every file would belong to whoever ran this, and a set-user-id mount would give up root.
    chmod -R ug-s root
    mke2fs -q -t ext4 -O ^has_journal,^metadata_csum -d root root.img 2G
    rm -r root
}

# Sets kernel_directory and root_directory.
prepare_image() {
    local lab=$ROOT/tests/lab
    kernel_directory=$(cached kernel \
        "$(declare -f build_kernel build_siw lighten_modules extract_kernel pack_initramfs)" \
        build_kernel)
    # shellcheck disable=SC2034 # For the caller.
    root_directory=$(cached root "$kernel_directory $(declare -f build_root) $(<"$lab/packages")" \
        build_root "$kernel_directory" "$lab/packages")
}
