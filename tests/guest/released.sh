# shellcheck shell=bash
# The released commit beside today's: its library on today's module, its examples on today's
# library, and a job with a rank of each, which both must refuse.
# host: tests/compat/build
# host: tests/drivers/build "$BIN/drivers"
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh
shopt -s inherit_errexit
compat=$(dirname "$BIN")/compat
# shellcheck source=tests/compat/lib.sh
. tests/compat/lib.sh
export PINFOLD_WATCH=module
root=127.0.0.1:7471

echo "the released library on today's module"
if has_io_uring; then
	said=$(PINFOLD_STATS=1 on released cached_writes-c 2>&1)
	[[ $said == *"watch=module hits=99 misses=1 "* ]] || fail "the example said: $said"
fi
# The released doctor expects a key to outlast mprotect, which it cannot from 5.9 to 5.18.
cases='private: m'
[ "$VM_KERNEL" != 5.10 ] || cases='private: munmap'
report=$("$compat/released/bin/pinfold" doctor --self-test --nics rxe0 --only "$cases")
grep -qE '^ok +nic +rxe0: .*the module registers' <<<"$report" || fail "the doctor said: $report"
grep -qE '^ok +self-test +module on rxe0: [1-9][0-9]* fresh, 0 stale, 0 failed' <<<"$report" ||
	fail "the doctor said: $report"

echo "the JSON of pingpong"
keeps json_fields pingpong --sizes 4K --rounds 4

# greet SIDE PROGRAM SIDE PROGRAM
greet() {
	echo "$2 on $1, with $4 on $3"
	{
		on "$1" "$2" $root 0 2 &
		on "$3" "$4" $root 1 2
		wait $!
	} | sort | diff - <(printf 'rank %s has: hello from rank %s\n' 0 1 1 0)
}
greet today put_get-rust today put_get-rust
greet today put_get-c today put_get-c

# refuse SIDE_OF_RANK_0 SIDE_OF_RANK_1
refuse() {
	local said
	echo "a rank on $1, with one on $2"
	said=$({
		on "$1" put_get-c $root 0 2 &
		on "$2" put_get-c $root 1 2 || true
		wait
	} 2>&1)
	[ "$(grep 'format 1' <<<"$said" | grep -c 'format 2')" = 2 ] || fail "the ranks said: $said"
}
refuse released today
refuse today released

echo "the released program of transfers that the segment's owner serves"
DRIVERS=$BIN/drivers on today formats staged $root 0 &
DRIVERS=$BIN/drivers on today formats staged $root 1
wait $!

# To fit CI, on one kernel: the other has the mpirun of rma.sh.
if [ "$VM_KERNEL" != 6.1 ]; then
	echo "the released MPI example"
	LD_LIBRARY_PATH=$compat/today/lib mpirun --allow-run-as-root --oversubscribe --bind-to none -n 2 \
		--mca pml ob1 --mca btl self,vader --mca mpi_yield_when_idle 1 "$compat/bin/mpi_ring" rxe0
fi
