# shellcheck shell=bash
# perftest, rping, fi_pingpong, ucx_perftest, and NetPIPE's integrity check.
# host: tools/lib/stacks --all
# shellcheck source=preload/tests/stacks/lib.sh
. preload/tests/stacks/lib.sh

run_netpipe() {
	mpi 4 "$2" "$1" NPopenmpi -i -n 3 -p 0 -l 65536 -u 1048576 -o /dev/null
	grep -q 'Integrity check passed' "$log" || show_and_fail "NetPIPE checked nothing"
	! grep -q 'Integrity check failed' "$log" || show_and_fail "NetPIPE found wrong bytes"
	echo "$watch, $1: NetPIPE over $2: $(total hits) hits, $(total registrations) registrations"
}

run_all() {
	for keys in revoked cached; do
		for program in ib_write_bw ib_read_bw ib_atomic_bw ib_send_lat; do
			over_tcp $keys $program -d rxe0 -x 1 -n 20 -F
		done
		run_rping $keys
		over_tcp $keys fi_pingpong -p verbs -e msg -d rxe0 -I 10 -S 65536 -c
		over_tcp $keys fi_pingpong -p 'verbs;ofi_rxm' -e rdm -I 4 -S 1048576 -c
		over_tcp $keys ucx_perftest -t tag_bw -s 1048576 -n 4 -w 1
		run_netpipe $keys ucx
		run_netpipe $keys libfabric
	done
}
each_watch run_all
