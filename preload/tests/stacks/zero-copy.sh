# shellcheck shell=bash
# UCX, old and new, sends without a copy at every size at which it does with its own cache.
# host: tools/lib/stacks --all
# shellcheck source=preload/tests/stacks/lib.sh
. preload/tests/stacks/lib.sh

export UCX_TLS=rc_verbs,ud_verbs

# Both print the least size that a tagged send does not copy, from UCX's own table of protocols.
old_threshold() {
	"$@" ucx_info -e -u t &>"$log" || show_and_fail "ucx_info failed"
	grep ' tag_send:' "$log" | grep -oP '\d+(?=\.\.<(egr/zcopy|rndv)>)' | sed -n 1p
}

new_threshold() {
	UCX_PROTO_INFO=y "$@" "$STACKS/openmpi-5/bin/ucx_perftest" -l -t tag_bw -s 8 -n 1 -w 0 &>"$log" ||
		show_and_fail "ucx_perftest failed"
	sed -n '/ucp_tag_send\* from host memory/,$p' "$log" | grep -oP '\d+(?=\.\.\S+ +\|.*zero-copy)' | sed -n 1p
}

for ucx in old new; do
	own=$(${ucx}_threshold env) || show_and_fail "the $ucx UCX gave no threshold"
	ours=$(${ucx}_threshold "$BIN/pinfold" run)
	priced=$(${ucx}_threshold env UCX_IB_MEM_REG_OVERHEAD=16us UCX_IB_MEM_REG_GROWTH=0.06ns \
		"$BIN/pinfold" run)
	echo "$ucx UCX copies below: $own B on its own cache, $ours B on pinfold, $priced B if it prices in a registration"
	# Versions differ a little in their price of a hit.
	[ "$ours" -le $((own + own / 100)) ] || fail "the $ucx UCX copies where it did not"
	# On Soft-RoCE the old one's threshold hardly follows the price.
	[ $ucx = old ] || [ "$priced" -gt "$own" ] || fail "the threshold does not follow the price, so this proves nothing"
done
