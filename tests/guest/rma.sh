# shellcheck shell=bash
# Spaces, segments, and put and get between processes, with and without the module; the examples;
# and the same over libfabric's verbs;ofi_rxm.
# To fit CI, 6.12 moves 64 MiB and has conda-forge's libfabric, and 6.1 has mpirun and Debian's.
# RMA_FULL=1 runs all of it, at full size, in every mode.
# host: tests/drivers/build "$BIN/drivers"
# host: cc -O2 -Wall -Wextra -Werror -Iuapi tests/rma/c_abi.c -L"$BIN" -lpinfold -o "$BIN/rma_c_abi"
# host: cc -O2 -Wall -Wextra -Werror -Iuapi examples/put_get.c -L"$BIN" -lpinfold -o "$BIN/examples/put_get_c"
# host: mpicc -O2 -Wall -Wextra -Werror -Iuapi examples/mpi_ring.c -L"$BIN" -lpinfold -o "$BIN/examples/mpi_ring"
# host: echo "${RMA_FULL:-0}" >"$BIN/rma-full"
# host: tools/lib/libfabric >"$BIN/newer-libfabric"
. tests/guest/lib.sh

full=$(<"$BIN/rma-full")
export LD_LIBRARY_PATH=$BIN EXPECTED_WATCH=module RMA_FABRIC=verbs RMA_LARGEST_MIB=64

skipped=()
if [ "$VM_KERNEL" = 5.10 ]; then
	echo "skipped: an unmapped segment, since this Soft-RoCE never says that it has refused a key"
	echo "skipped: slots in huge pages, since they are proved through the io_uring of 5.19"
	skipped=(--skip an_unmapped_segment --skip in_huge_pages)
fi

rma() { cargo_test rma --include-ignored --test-threads 1 "${skipped[@]}" "$@"; }

two_ranks() {
	"$1" 127.0.0.1:7471 0 2 &
	"$1" 127.0.0.1:7471 1 2
	wait $!
}

greet() { two_ranks "$BIN/examples/$1" | sort | diff - <(printf 'rank %s has: hello from rank %s\n' 0 1 1 0); }

every_test() {
	rma in_huge_pages transfers:: failures:: peers:: notices:: a_writer_that_wakes_up --skip for_a_user --skip a_backlog --skip middle_of_gets
	LD_LIBRARY_PATH=$BIN/drivers rma devices::
	two_ranks "$BIN/rma_c_abi"
	greet put_get
	greet put_get_c
}

# MPI carries only the all-gather and the barriers, over shared memory.
ring() {
	mpirun --allow-run-as-root --oversubscribe --bind-to none -n 4 --mca pml ob1 --mca btl self,vader \
		--mca mpi_yield_when_idle 1 "$BIN/examples/mpi_ring" rxe0,rxe1
}

# over_libfabric [FOLDER]: of another libfabric than the system's
over_libfabric() (
	# Smaller buffers, since ofi_rxm makes thousands for each endpoint.
	export LD_LIBRARY_PATH=${1:+$1:}$BIN RMA_FABRIC='verbs;ofi_rxm' FI_OFI_RXM_BUFFER_SIZE=1024
	rma added_updated_and_removed after_all_its_bytes the_manual_watch
	[[ $full != 1 ]] || rma transfers:: failures:: notices:: --skip for_a_user
)

[[ $full = 1 || $VM_KERNEL = 6.12 ]] || RMA_LARGEST_MIB=3
every_test
[[ $full != 1 && $VM_KERNEL = 6.12 ]] || ring
[[ $full != 1 && $VM_KERNEL = 6.12 ]] || over_libfabric
[[ $full != 1 && $VM_KERNEL != 6.12 ]] || over_libfabric "$(<"$BIN/newer-libfabric")"

has_uffd_watch || exit 0
unload_module
EXPECTED_WATCH=uffd
as_user cargo_test rma --ignored for_a_user
if [[ $full = 1 ]]; then
	every_test
	ring
else
	RMA_LARGEST_MIB=3 rma four_ranks a_rank_killed destroyed_segment_takes_no
fi
