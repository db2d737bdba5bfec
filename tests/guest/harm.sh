# shellcheck shell=bash
# Do no harm: the cases of tests/harm that need the module, an RDMA device or the machine's limits,
# and a few random programs. `tools/test harm --cases --kernel K` runs every case.
# host: make -sj2 -C tests/harm LIB="$BIN/deps"
. tests/guest/lib.sh
programs=$BIN/deps/harm

"$programs/cases" --automatic an_ancestors_limit lowered_later headers rdma_cgroups verbs_objects \
	again_at_once a_few_huge full_pool leaves_half leave_half rdmav_fork_safe a_child_shares \
	second_acquire array_of_the_program mlockall real_time

# A smaller limit is reached sooner.
usual=$(</proc/sys/vm/max_map_count)
trap 'echo "$usual" >/proc/sys/vm/max_map_count' EXIT
echo 3000 >/proc/sys/vm/max_map_count
"$programs/cases" thread_heaps
"$programs/differential" 0 1 15 glibc
"$programs/differential" 2 1 15 jemalloc
"$programs/differential" 3 1 15 mimalloc
