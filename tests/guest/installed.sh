# shellcheck shell=bash
# Programs built outside the checkout against the installed product, with and without the module.
# usual kernel: 6.1
# host: tools/stages/installed
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh
installed=$(dirname "$BIN")/installed

# libfabric finds its devices through the connection manager.
modprobe rdma_ucm
tests/installed/run "$installed/bin" rxe0 module
unload_module
if has_uffd_watch; then
	tests/installed/run "$installed/bin" rxe0 uffd
	as_user "$installed/bin/rust-rdma" rxe1 uffd
fi
rmmod rdma_ucm

# A machine with no libibverbs, no /dev and no /sys; and at first, no /proc.
bare=$installed/bare
report=$(chroot "$bare" /pinfold doctor)
[[ $report == *"cannot load libibverbs"*"watch        none"* ]] || fail "the doctor said: $report"
has_io_uring || exit 0
report=$(PINFOLD_STATS=1 chroot "$bare" /example-c 2>&1)
[[ $report == *"watch=none hits=0 misses=100 "*"could not use the uffd watch"* ]] || fail "the summary was: $report"
mount -t proc proc "$bare/proc"
[ "$(chroot "$bare" /example-c)" = "99 hits, 1 misses" ] || fail "the example did not hit"
umount "$bare/proc"
