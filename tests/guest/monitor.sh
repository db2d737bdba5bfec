# shellcheck shell=bash
# pinfold as libfabric's memory monitor. `tools/test stacks monitor` has the rest.
# host: cargo build -q --lib --bins --example cached_writes
# host: tools/lib/stacks
# shellcheck source=preload/tests/stacks/lib-monitor.sh
. preload/tests/stacks/lib-monitor.sh

# Each kernel takes one watch.
watch=module
if [ "$VM_KERNEL" = 6.1 ]; then
	watch=uffd
	unload_module
fi
has_windows || export PINFOLD_REMOTE_KEYS=cached
two_domains "$STACKS/host" "$STACKS/monitor-plug-in.so"
