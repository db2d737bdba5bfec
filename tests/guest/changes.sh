# shellcheck shell=bash
# The table of memory changes on Soft-RoCE, and leases under fire, with the module.
# host: make -s -C tests/c LIB="$BIN/deps" guest${CARGO_BUILD_TARGET:+-cross}
. tests/guest/lib.sh

# Some changes need a real file system, swap, or KSM at work.
scratch=$(mktemp -d)
disk=$scratch/disk
restore() {
	echo 0 >/sys/kernel/mm/ksm/run
	swapoff "$disk/swap" || true
	umount "$disk" || true
}
trap restore EXIT
# The ext4 of older kernels needs this, but does not declare it.
modprobe -q crc32c_generic || true
modprobe -a loop ext4
truncate -s 48M "$scratch/image"
mkfs.ext4 -q -b "$(getconf PAGESIZE)" -O ^has_journal "$scratch/image"
mkdir "$disk"
mount -o loop "$scratch/image" "$disk"
chmod 1777 "$scratch" "$disk"
fallocate -l 16M "$disk/swap"
chmod 600 "$disk/swap"
mkswap -q "$disk/swap"
swapon "$disk/swap"
echo 1 >/sys/kernel/mm/ksm/run

TMPDIR=$disk cargo_test changes --include-ignored --nocapture --test-threads 1 table::on_
trap - EXIT
restore

# These need libraries that the arm64 guest does not have.
[ -z "$CARGO_BUILD_TARGET" ] || set -- --skip jemalloc --skip mimalloc --skip ucx
has_uffd_watch || set -- --skip userfaultfd --skip a_child_can_use
has_io_uring || set -- "$@" --skip programs::under_ --skip programs::beside_ucx
cargo_test changes --include-ignored --nocapture --test-threads 1 "$@" \
	--skip table:: --skip hooks --skip _sanitizer --skip valgrind --skip hooked --skip notice_a_stale --skip number_of_ranges
