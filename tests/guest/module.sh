# shellcheck shell=bash
# The module on its own, through the C programs of tests/kmod.
# host: tools/lib/build-kmod-tests
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh
tests=target/kmod-tests/kmod-tests

$tests

load_module max_regions=3 max_pinned_bytes=1M kernel_registration=0
$tests parameters_cap_each_process

# ib_uverbs must be there first and leave last: that is what has a device's removal reach pinfold first.
unload_module
for link in /sys/class/infiniband/*; do rdma link delete "${link##*/}"; done
rmmod rdma_rxe ib_uverbs
if load_module 2>/dev/null; then fail "pinfold.ko loaded ahead of ib_uverbs"; fi
modprobe ib_uverbs
load_module
if rmmod ib_uverbs 2>/dev/null; then fail "ib_uverbs left ahead of pinfold.ko"; fi

# So far the devices were older than the module. These are younger.
modprobe rdma_rxe
VM_NICS=2 add_nics
$tests keys_move_bytes_on_each_nic
$tests a_link_is_deleted_under_busy_threads
