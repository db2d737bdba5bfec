# shellcheck shell=bash
# Spaces, segments, and put and get between processes, with and without the module; the examples.
# To fit CI, 64 MiB moves only on 6.12 and mpirun runs only on 6.1, both with the module.
# RMA_FULL=1 runs all of it, at full size, in every mode.
# host: tests/drivers/build "$BIN/drivers"
# host: cc -O2 -Wall -Wextra -Werror -Iuapi tests/rma/c_abi.c -L"$BIN" -lpinfold -o "$BIN/rma_c_abi"
# host: cc -O2 -Wall -Wextra -Werror -Iuapi examples/put_get.c -L"$BIN" -lpinfold -o "$BIN/examples/put_get_c"
# host: mpicc -O2 -Wall -Wextra -Werror -Iuapi examples/mpi_ring.c -L"$BIN" -lpinfold -o "$BIN/examples/mpi_ring"
# host: echo "${RMA_FULL:-0}" >"$BIN/rma-full"
. tests/guest/lib.sh

full=$(<"$BIN/rma-full")
export LD_LIBRARY_PATH=$BIN EXPECTED_WATCH=module RMA_LARGEST_MIB=64

rma() { cargo_test rma --ignored --test-threads 1 "$@"; }

two_ranks() {
	"$1" 127.0.0.1:7471 0 2 &
	"$1" 127.0.0.1:7471 1 2
	wait $!
}

every_test() {
	local example
	rma slots:: transfers:: failures:: --skip for_a_user
	LD_LIBRARY_PATH=$BIN/drivers rma devices::
	two_ranks "$BIN/rma_c_abi"
	for example in put_get put_get_c; do
		two_ranks "$BIN/examples/$example" | sort | diff - <(printf 'rank %s has: hello from rank %s\n' 0 1 1 0)
	done
}

# MPI carries only the all-gather and the barriers, over shared memory.
ring() {
	mpirun --allow-run-as-root --oversubscribe --bind-to none -n 4 --mca pml ob1 --mca btl self,vader \
		--mca mpi_yield_when_idle 1 "$BIN/examples/mpi_ring" rxe0,rxe1
}

[[ $full = 1 || $VM_KERNEL = 6.12 ]] || RMA_LARGEST_MIB=3
every_test
[[ $full != 1 && $VM_KERNEL = 6.12 ]] || ring

unload_module
EXPECTED_WATCH=uffd
as_user cargo_test rma --ignored for_a_user
if [[ $full = 1 ]]; then
	every_test
	ring
else
	RMA_LARGEST_MIB=3 rma four_ranks killed destroyed_segment
fi
