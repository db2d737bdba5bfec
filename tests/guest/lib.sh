# shellcheck shell=bash
# For the scripts in this folder, which tools/test guest runs with bash at the top of the repository.
# A script ends, and fails, at its first failing command.
#
#   $BIN                           the folder with pinfold, libpinfold.so and examples/
#   $VM_KERNEL                     6.1, 6.12, debug or source
#   cargo_test TARGET [ARG...]     runs a test binary (TARGET pinfold: the library's unit tests)
#   as_user COMMAND...             runs a program or a function unprivileged
#   load_module [PARAM=VALUE...], unload_module, add_nics
#   pages_on_demand                whether this kernel's Soft-RoCE can
#   fail MESSAGE
set -euo pipefail
# shellcheck source=tools/lib/guest.sh
. /run/vm/guest.sh

# When a test is taken to have hung. The kernel's checkers make everything many times slower.
[ "$VM_KERNEL" != debug ] || export HANG_SECONDS=3600

fail() {
	echo "FAILED: $*" >&2
	exit 1
}

pages_on_demand() { [[ $(ibv_devinfo -v -d rxe0) == *ODP_SUPPORT* ]]; }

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
