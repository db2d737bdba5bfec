# shellcheck shell=bash
# mpi_remap on Open MPI 4 and 5: no wrong round, and with cached keys no more registrations than
# the stack's own cache makes when it can see the remaps.
# host: tools/lib/stacks --all
# shellcheck source=preload/tests/stacks/lib.sh
. preload/tests/stacks/lib.sh

under_pinfold() {
	for keys in revoked cached; do
		remap "$version" "$stack" $keys raw
		echo "| $version | $stack | pinfold, $watch, $keys | raw | $wrong | $(total registrations) |"
	done
	[ "$(total registrations)" -le "$allowed" ] || show_and_fail "more registrations than the stack's own $allowed"
	# Else the stack has copied the buffer, and proved nothing.
	[ "$(total hits)" -ge 20 ] || show_and_fail "too few hits"
}

echo '| Open MPI | over | cache | remapped by | rounds wrong | registrations |'
for version in 4 5; do
	for stack in ucx libfabric; do
		for how in raw libc; do
			remap $version $stack own $how
			echo "| $version | $stack | its own | $how | $wrong | $(total registrations) |"
		done
		allowed=$(total registrations)
		each_watch under_pinfold
	done
done
