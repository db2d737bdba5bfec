# shellcheck shell=bash
# libfabric's own cache, with pinfold as its monitor. For the scripts of the guest.
# shellcheck source=preload/tests/stacks/lib.sh
. preload/tests/stacks/lib.sh

shrink_fabric_pools
# A small cache, so that the monitor's budget is passed.
ENTRIES=16
SMALL=(env "FI_MR_CACHE_MAX_COUNT=$ENTRIES")

# two_domains COMMAND...: runs c/monitor.c under the monitor.
two_domains() {
	"${SMALL[@]}" PINFOLD_STATS=1 "$BIN/pinfold" run --fabric-monitor "$@" &>"$log" || show_and_fail "$* failed"
	grep -q '^0 reads wrong' "$log" || show_and_fail "$* read wrong bytes"
	check_served "$*"
	[ "$(total reused)" -ge 12 ] || show_and_fail "libfabric's cache did not hit"
	[ "$(total most_ranges)" -le $((16 * ENTRIES)) ] || show_and_fail "the watches passed their limit"
	echo "$watch: ${*##*/}: $(grep -o 'libfabric=.*' "$log")"
}

# monitored_remap 4|5: each rank's buffer has six mappings in 20 rounds, which leaves 14 hits.
monitored_remap() {
	PINFOLD_FABRIC_MONITOR=on remap "$1" libfabric revoked raw
	[ "$(total reused)" -ge 28 ] || show_and_fail "libfabric's cache did not hit"
	echo "$watch: Open MPI $1, $(grep -om 1 'libfabric=[0-9.]*' "$log"): $wrong rounds wrong, $(total reused) hits"
}
