# shellcheck shell=bash
# The table of the README: Open MPI 4 on its stacks' own caches, and on pinfold.
# host: tools/lib/stacks
# shellcheck source=preload/tests/stacks/lib.sh
. preload/tests/stacks/lib.sh

watch=module
echo "Rounds that deliver wrong bytes, when a buffer's pages are replaced behind libc's back:"
printf '%-24s %-14s %s\n' 'Open MPI over' 'its own cache' 'pinfold run'
for stack in ucx libfabric; do
	remap 4 $stack own raw
	own=$wrong
	remap 4 $stack revoked raw
	printf '%-24s %-14s %s\n' $stack "$own" "$wrong"
done
