# shellcheck shell=bash
# Queue pairs, and one region on several Soft-RoCE devices.
. tests/guest/lib.sh

as_user cargo_test pinfold --ignored rma::queue nic::verbs
unshare --pid --fork "$(readlink "$TEST_BINARIES/pinfold")" --ignored nic::verbs::identity
as_user cargo_test verbs --ignored loopback
