# shellcheck shell=bash
# rdma-core's own tests end as they do on plain verbs, but for those that pyverbs.differ lists.
# host: tools/lib/stacks --all
# shellcheck source=preload/tests/stacks/lib.sh
. preload/tests/stacks/lib.sh

# outcomes COMMAND...: prints each test's name and outcome.
# test_resize_cq is left out: on Soft-RoCE it often fails on plain verbs, but not in every run.
outcomes() {
	env -C "$STACKS" "$@" /usr/bin/python3 "$PWD/preload/tests/stacks/outcomes.py" --dev rxe0 --gid 1 2>"$log" |
		sed /test_resize_cq/d || show_and_fail "rdma-core's tests did not finish"
}

tally() { awk '{ print $2 }' "$1" | sort | uniq -c | xargs; }

same_as_plain() {
	for keys in revoked cached; do
		on $keys
		outcomes "${launcher[@]}" >/tmp/served
		check_served "rdma-core's tests"
		echo "$watch, $keys: $(tally /tmp/served); $(total hits) hits"
		diff <(diff /tmp/plain /tmp/served | sed -n 's/^> //p') \
			<(sed -n "s/^$keys  *//p" preload/tests/stacks/pyverbs.differ) ||
			fail "with $keys keys, the tests that differ (<) are not those listed (>)"
	done
}

outcomes >/tmp/plain
echo "plain verbs: $(tally /tmp/plain)"
grep -q 'test_mr.* passed' /tmp/plain || show_and_fail "no test of MRs passes on plain verbs"
each_watch same_as_plain
