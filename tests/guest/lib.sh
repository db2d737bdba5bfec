# shellcheck shell=bash
# For the scripts in this folder, which tools/test guest runs with bash at the top of the repository.
# A script ends, and fails, at its first failing command.
#
#   $BIN                           the folder with pinfold, libpinfold.so and examples/
#   $VM_KERNEL                     as given to tools/vm --kernel
#   $KMOD_TESTS                    the program that tools/lib/build-kmod-tests makes
#   cargo_test TARGET [ARG...]     runs a test binary (TARGET pinfold: the library's unit tests)
#   as_user COMMAND...             runs a program or a function unprivileged
#   load_module [PARAM=VALUE...], unload_module, add_nics, delete_nics
#   unload_rdma                    after unload_module: deletes the devices, and unloads ib_core
#   pages_on_demand                whether this kernel's Soft-RoCE can
#   has_uffd_watch                 whether this kernel is new enough; if not, it says "skipped"
#   has_windows                    whether its Soft-RoCE has memory windows; likewise
#   has_io_uring                   whether an io_uring can serve as a NIC; likewise
#   fail MESSAGE
set -euo pipefail
# shellcheck source=tools/lib/guest.sh
. /run/vm/guest.sh

# When a test is taken to have hung. The kernel's checkers make everything many times slower.
[ "$VM_KERNEL" != debug ] || export HANG_SECONDS=3600

export KMOD_TESTS=target/${CARGO_BUILD_TARGET:-}/kmod-tests/kmod-tests

fail() {
	echo "FAILED: $*" >&2
	exit 1
}

delete_nics() {
	local link
	for link in /sys/class/infiniband/*; do rdma link delete "${link##*/}"; done
}

unload_rdma() {
	local holder
	delete_nics
	# Those that another one holds go in a later round.
	for _ in 1 2 3 4; do
		for holder in /sys/module/ib_core/holders/*; do rmmod "${holder##*/}" 2>/dev/null || true; done
	done
	rmmod ib_core
}

pages_on_demand() { [[ $(ibv_devinfo -v -d rxe0) == *ODP_SUPPORT* ]]; }

has_uffd_watch() {
	[ "$VM_KERNEL" = 5.10 ] || return 0
	echo "under the uffd watch: skipped: this kernel is too old for it"
	return 1
}

has_windows() {
	[ "$VM_KERNEL" = 5.10 ] || return 0
	echo "with memory windows: skipped: this kernel's Soft-RoCE has none"
	return 1
}

has_io_uring() {
	[ "$VM_KERNEL" = 5.10 ] || return 0
	echo "with an io_uring as the NIC: skipped: that needs Linux 5.19"
	return 1
}

cargo_test() {
	[ -x "$TEST_BINARIES/$1" ] || fail "no test binary named $1 was built"
	"$(readlink "$TEST_BINARIES/$1")" "${@:2}"
}

as_user() {
	if declare -F -- "$1" >/dev/null; then
		run_unprivileged bash -euo pipefail -c "$(declare -f)"$'\n"$@"' bash "$@"
	else
		run_unprivileged "$@"
	fi
}
