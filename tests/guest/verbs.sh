# shellcheck shell=bash
# Queue pairs, and one region on several Soft-RoCE devices by each registration path.
. tests/guest/lib.sh

as_user cargo_test pinfold --ignored rma::queue nic::verbs
unshare --pid --fork "$(readlink "$TEST_BINARIES/pinfold")" --ignored nic::verbs::identity
as_user cargo_test verbs --ignored loopback:: soft_roce --skip odp::
if pages_on_demand; then
	as_user cargo_test verbs --ignored --test-threads 1 odp::soft_roce_with_it
else
	echo "on-demand keys: skipped: this kernel's Soft-RoCE has no on-demand paging"
	as_user cargo_test verbs --ignored odp::soft_roce_without_it
fi

windows=windows::
has_windows || windows=

# The cgroup stands for a NIC with few keys.
limit_keys() { echo "rxe0 hca_object=$1" >/sys/fs/cgroup/job/rdma.max; }
trap 'limit_keys max' EXIT

on_path() {
	echo "registration path: $1"
	export EXPECTED_PATH=$1
	as_user cargo_test verbs --ignored --test-threads 1 nics:: unmapped:: $windows limits::memlock --skip removal
	limit_keys 16
	as_user cargo_test verbs --ignored rdma_cgroup
	limit_keys max
	cargo_test verbs --ignored removal
	add_nics
}

on_path kernel
load_module kernel_registration=0
on_path watched
has_uffd_watch || exit 0
unload_module
on_path unloaded
