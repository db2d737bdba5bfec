# shellcheck shell=bash
# pinfold run on Soft-RoCE: plain verbs' behaviour, and a few of the programs of `tools/test stacks`.
# host: tools/lib/stacks
# shellcheck source=preload/tests/stacks/lib.sh
. preload/tests/stacks/lib.sh

# same_as_plain TEST KEYS COMMAND...: it passes and prints the same, with the preload and without.
same_as_plain() {
	local plain=/tmp/plain-$1 printed
	export VERBS_TEST=$1
	[ -e "$plain" ] || as_user "${@:3}" >"$plain" || fail "$1 fails without the preload"
	printed=$(as_user timeout -s KILL "${HANG_SECONDS:-120}" env "LD_PRELOAD=$BIN/libpinfold_preload.so" "PINFOLD_REMOTE_KEYS=$2" PINFOLD_STATS=1 \
		"${@:3}" 2>"$log") || show_and_fail "$1 failed, with $2 keys"
	[ "$printed" = "$(<"$plain")" ] || fail "$1, with $2 keys: $(diff "$plain" - <<<"$printed")"
	check_served "$1"
	[ "$(total regions)" = 0 ] || show_and_fail "$1 left regions"
}

# Each kernel takes one stack and one watch.
stack=ucx watch=module
if [ "$VM_KERNEL" = 6.1 ]; then
	stack=libfabric watch=uffd
	unload_module
	shrink_fabric_pools
fi

# With no windows a revoked key is registered each time, and the stacks keep their own caches.
best=revoked
has_windows || best=cached

for test in errors dlvsym close-early fork fork-safe room-in-memlock; do
	for keys in revoked cached; do same_as_plain $test $keys "$STACKS/verbs-test"; done
done
for test in reach relaxed other-iova threads main-ends-first main-ends-later; do same_as_plain $test revoked "$STACKS/verbs-test"; done
for keys in revoked cached; do
	same_as_plain remapped $keys "$STACKS/host" "$STACKS/plug-in.so"
	[[ $keys = revoked && $best = cached ]] || [ "$(total registrations)" = 5 ] || show_and_fail "the plug-in's buffers were not cached"
done
VERBS_TEST=cancelled "$BIN/pinfold" run "$STACKS/verbs-test"
"$BIN/pinfold" run --remote-keys=cached "$STACKS/no-allocation"

run_rping $best
over_tcp cached ib_write_bw -d rxe0 -x 1 -n 20 -F
remap 4 $stack $best raw
echo "$watch, $best: mpi_remap over $stack: $wrong rounds wrong"
