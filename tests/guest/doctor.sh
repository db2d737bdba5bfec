# shellcheck shell=bash
# pinfold doctor and pinfold stat. Each fault is made, found, and mended by the doctor's own command.
# usual kernel: 6.12
# host: cc -Iuapi -o "$BIN/job" tests/cli/job.c -L"$BIN" -lpinfold
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh
pinfold=$BIN/pinfold
# The guest sees the host's files, and so any mark of a container there.
rm -f /.dockerenv /run/.containerenv

# doctor STATUS [ARG...]: runs it unprivileged, and keeps its report.
doctor() {
	local status=0
	report=$(as_user "$pinfold" doctor "${@:2}") || status=$?
	[ $status = "$1" ] || fail "the doctor exited with $status: $report"
}

says() { grep -qE -- "$1" <<<"$report" || fail "'$1' is not in: $report"; }

# Runs the command under the finding that matches.
mend() {
	local command
	says "$1"
	command=$(grep -m1 -A1 -E -- "$1" <<<"$report" | tail -1)
	echo "mending: ${command##+( )}"
	eval "${command//sudo /}"
}
shopt -s extglob

report=$("$pinfold" doctor --strict) || fail "a sound node has findings: $report"
echo "$report"
says '^ok +watch +module'
says '^ok +nic +rxe3: port 1 is up .*the module registers'
if pages_on_demand; then
	says '^ok +odp +rxe0, rxe1, rxe2, rxe3: on-demand paging of ranges'
else
	says '^note +odp +rxe0, rxe1, rxe2, rxe3: no on-demand paging'
fi

uverbs=/dev/infiniband/$(basename "$(dirname "$(grep -lx rxe1 /sys/class/infiniband_verbs/*/ibdev)")")
chmod 600 /dev/pinfold "$uverbs"
ip link set dummy2 down
doctor 1
echo "$report"
if has_uffd_watch; then says '^ok +watch +uffd, since the module cannot be used'; fi
says '^WARN +memlock +only 8 MiB'
mend '^WARN +device +this user may not open /dev/pinfold'
mend '^FAIL +nic +rxe1: this user may not open'
mend '^WARN +nic +rxe2: port 1 is down'
doctor 0 --self-test --only 'private: munmap'
says '^ok +watch +module'
says '^ok +nic +rxe2'
for nic in rxe{0..3}; do says "^ok +self-test +module on $nic: [1-9][0-9]* fresh, 0 stale, 0 failed"; done

# shows_a_job WATCH: root and the job's user see it, from outside its PID namespace; another user does not.
shows_a_job() {
	local orders process
	coproc job { LD_LIBRARY_PATH=$BIN unshare --pid --fork setpriv --reuid 65534 --regid 65534 --clear-groups "$BIN/job"; }
	orders=${job[1]} process=$!
	printf '%s\n' open 'lease 4 buffers 25 times' >&"$orders"
	head -2 <&"${job[0]}" >/dev/null
	report=$(as_user "$pinfold" stat)
	echo "$report"
	says "job +0 +$1 +96 +4 +96.0 +0 +0 +4 +256 KiB +4 MiB"
	report=$("$pinfold" stat --json)
	says "\"state\":\"running\".*\"watch\":\"$1\""
	report=$(setpriv --reuid 1234 --regid 1234 --clear-groups "$pinfold" stat)
	says '^No process'
	exec {orders}>&-
	wait "$process"
}
shows_a_job module

# The module, loaded ahead of ib_uverbs.
unload_module
delete_nics
rmmod rdma_rxe ib_uverbs
load_module
modprobe -a ib_uverbs rdma_rxe
add_nics
doctor 0
says '^WARN +module +it makes no MRs, since it was loaded before ib_uverbs'
says '^ +sudo rmmod pinfold && sudo modprobe pinfold$'
says '^ok +nic +rxe0: .*the module watches and ibv_reg_mr registers'
load_module
report=$("$pinfold" doctor --strict) || fail "loading it again did not mend that: $report"

# OFED, installed after the module. Only the list of modules says so.
modules=/lib/modules/$(uname -r)
mkdir /tmp/with-ofed
printf 'updates/%s.ko:\n' mlx_compat pinfold >/tmp/with-ofed/modules.dep
mount --bind /tmp/with-ofed "$modules"
trap 'umount "$modules"' EXIT
doctor 0
says '^WARN +module +OFED is installed, and .* must be built again'
says '^ +sudo rmmod pinfold && sudo systemctl restart openibd && .*dkms install'
unload_module
doctor 0
says '^WARN +module +installed, but not loaded; if OFED was installed or upgraded since'
says '^ +.*sudo dkms remove .* && sudo dkms install'
trap - EXIT
umount "$modules"

has_uffd_watch || exit 0
unload_module
doctor 0
says '^WARN +module +not installed'
says '^ok +nic +rxe0: .*ibv_reg_mr registers'
shows_a_job uffd
