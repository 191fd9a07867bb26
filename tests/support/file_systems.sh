# shellcheck shell=bash
# File systems and devices for a test to use. They need root, and a mount namespace of the
# test's own (see enter_private_network), with which they vanish. Needs cases.sh.

# Whether this kernel and user can have a KIND of make_file_system.
can_mount() { # KIND
    local type=${1/bindfs/fuse}
    grep -qw "$type" /proc/filesystems || modprobe -q "$type" 2>/dev/null || return
    case $1 in
    tmpfs) ;;
    bindfs) [[ -w /dev/fuse ]] && can_mount ext4 ;;
    *) [[ -w /dev/loop-control ]] ;;
    esac
}

# make_file_system ext4|xfs|btrfs|tmpfs|overlay|bindfs DIRECTORY [SIZE]: mounts a new, empty one.
# Its image is DIRECTORY.img. overlay and bindfs lie on an ext4 at DIRECTORY.under, where overlay's
# layers are `lower` and `upper`. XFS takes no size below 300M.
make_file_system() {
    local size=${3:-320M} under=$2.under
    mkdir -p "$2"
    case $1 in
    tmpfs) mount -t tmpfs -o "size=$size" tmpfs "$2" ;;
    overlay)
        make_file_system ext4 "$under" "$size"
        mkdir "$under"/{lower,upper,work}
        mount -t overlay -o "lowerdir=$under/lower,upperdir=$under/upper,workdir=$under/work" \
            overlay "$2"
        ;;
    bindfs)
        make_file_system ext4 "$under" "$size"
        bindfs "$under" "$2"
        ;;
    *)
        truncate -s "$size" "$2.img"
        format_as "$1" "$2.img"
        mount -o loop "$2.img" "$2"
        ;;
    esac
}

format_as() { # ext4|xfs|btrfs FILE_OR_DEVICE
    case $1 in
    ext4) mkfs.ext4 -qF -b 4096 -m 0 -E lazy_itable_init=0 "$2" ;;
    xfs) mkfs.xfs -qf -m reflink=1 "$2" ;;
    btrfs) mkfs.btrfs -qf "$2" >/dev/null ;;
    esac
}

remove_file_system() { # DIRECTORY
    ! mountpoint -q "$1" || umount "$1" || return
    # FUSE's daemon lets go of its directory a moment after the unmount.
    [[ ! -d $1.under ]] || wait_until 30 remove_file_system "$1.under" 2>/dev/null || return
    rm -rf "$1" "$1.img"
}
