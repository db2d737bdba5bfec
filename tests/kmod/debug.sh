# shellcheck shell=bash
# The part of tools/debug-kernel's run that needs its kernel, or is too long for CI. It comes last.
# host: tools/lib/build-kmod-tests
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh
tests=target/kmod-tests/kmod-tests
debug=/sys/kernel/debug
export HANG_SECONDS=7200
# Emulated, a round of a thousand steps takes this kernel about ten seconds.
if [ -n "${VM_EMULATED:-}" ]; then ROUNDS=15; else ROUNDS=1000; fi

for kind in failslab fail_page_alloc; do echo N >$debug/$kind/ignore-gfp-wait; done
for kind in failslab fail_page_alloc fail_usercopy; do echo 0 >$debug/$kind/verbose; done
echo 0 >$debug/fail_page_alloc/min-order
$tests every_allocation_may_fail

for seed in 2 3; do
	SEED=$seed ROUNDS=$ROUNDS $tests exerciser
	$tests a_link_is_deleted_under_busy_threads
	add_nics
done

# kmemleak names an object only once it is five seconds old and two scans have found it unchanged.
unload_module
for _ in 1 2; do
	sleep 6
	echo scan >$debug/kmemleak
done
if grep . $debug/kmemleak; then fail "kmemleak found the above"; fi
grep -Eq 'debug_locks: +1' /proc/lockdep_stats || fail "lockdep turned itself off"
