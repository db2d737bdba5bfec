#!/bin/bash
# Runs the tests of launchers.rs under each launcher, in network and host-name namespaces of their
# own. It needs root. The "nodes" of a job are daemons on this machine.
#
# usage: tests/rma/launchers.sh [LAUNCHER...]
#   ompi4, ompi4-nodes   Debian's Open MPI, on one node and on two
#   ompi5, ompi5-nodes   conda-forge's Open MPI 5
#   slurm                Debian's srun --mpi=pmix, on two nodes
#   slurm-hash           the same with PMIX_MCA_gds=hash, as many sites set it
set -euo pipefail
# shellcheck source=tools/lib/common.sh
. "$(dirname "$0")/../../tools/lib/common.sh"
self=$(readlink -f "$0")
ompi5=$CACHE/openmpi-5/prefix

start_slurm() {
	# Slurm resolves no name on a machine whose only address is 127.0.0.1.
	ip address add 127.0.0.2/8 dev lo
	hostname localhost
	mkdir "$work"/{a,b}
	(umask 077 && head -c 128 /dev/urandom >"$work/key")
	export SLURM_CONF=$work/slurm.conf
	cat >"$SLURM_CONF" <<-END
		ClusterName=test
		SlurmctldHost=localhost(127.0.0.1)
		AuthInfo=socket=$work/munge
		CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
		SlurmUser=root
		StateSaveLocation=$work/state
		SlurmctldPidFile=$work/slurmctld.pid
		SlurmdPidFile=$work/%n.pid
		SlurmdSpoolDir=$work/%n
		TmpFS=$work/%n
		ProctrackType=proctrack/pgid
		SlurmdParameters=config_overrides
		NodeName=a NodeHostname=localhost NodeAddr=127.0.0.1 Port=7001 CPUs=4
		NodeName=b NodeHostname=localhost NodeAddr=127.0.0.1 Port=7002 CPUs=4
		PartitionName=all Nodes=ALL Default=YES
	END
	munged -F -f --key-file "$work/key" --socket "$work/munge" --pid-file "$work/munge.pid" \
		--seed-file "$work/seed" 2>"$work/munge.log" &
	sleep 0.5
	slurmctld -D -i 2>"$work/slurmctld.log" &
	for node in a b; do slurmd -D -N "$node" 2>"$work/$node.log" & done
	for _ in {1..30}; do
		[ "$(timeout 2 sinfo -h -t idle -o %D 2>/dev/null)" != 2 ] || return 0
		sleep 0.3
	done
	tail "$work"/*.log >&2
	die "Slurm did not start"
}

# inside LAUNCHER TESTS
inside() {
	work=$(mktemp -d)
	chmod 755 "$work"
	trap 'jobs -p | xargs -r kill; wait; rm -rf "$work"' EXIT
	ip link set lo up
	local options="--allow-run-as-root --oversubscribe"
	if [[ $1 == *-nodes ]]; then
		# In place of ssh.
		cat >"$work/agent" <<-'END'
			#!/bin/bash
			while [[ $1 == -* ]]; do shift; done
			exec unshare -u sh -c "hostname $1; ${*:2}"
		END
		chmod +x "$work/agent"
		options+=" --host a:2,b:1"
		export OMPI_MCA_plm_rsh_agent=$work/agent PRTE_MCA_plm_ssh_agent=$work/agent
	fi
	export OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo
	case $1 in
	ompi4 | ompi4-nodes) export LAUNCHER="mpirun.openmpi $options" ;;
	ompi5 | ompi5-nodes)
		# Its daemons will not meet on loopback.
		ip link add near type veth peer name far
		ip address add 192.0.2.1/24 dev near
		ip link set near up && ip link set far up
		export LAUNCHER="$ompi5/bin/mpirun $options" MPICC=$ompi5/bin/mpicc
		export SURVIVE="--runtime-options recoverable" MPI_COMES_FIRST=1
		;;
	slurm | slurm-hash)
		start_slurm
		[ "$1" = slurm ] || export PMIX_MCA_gds=hash
		export LAUNCHER="srun --mpi=pmix -N 2" SURVIVE=--kill-on-bad-exit=0 LAUNCHER_KILLS=1
		EXPECTED="srun started this process without PMIx" srun --mpi=none "$2" -q launchers::with_no_launcher
		;;
	*) die "there is no launcher $1: see --help" ;;
	esac
	"$2" launchers:: --test-threads 2
}

case ${1-} in
-h | --help) usage && exit ;;
--inside)
	inside "$2" "$3"
	exit
	;;
'') set -- ompi4 ompi4-nodes ompi5 ompi5-nodes slurm slurm-hash ;;
esac
need_packages jq iproute2 libopenmpi-dev openmpi-bin
[[ $* != *slurm* ]] || need_packages munge slurmctld slurmd slurm-client
[[ $* != *ompi5* ]] || make_once "$CACHE/openmpi-5" from_conda_forge prefix 'openmpi=5' ucx libfabric
cd "$REPO"
tests=$(cargo test --locked --test rma --no-run --message-format json | jq -r 'select(.profile.test).executable')
failed=()
for launcher; do
	say "$launcher"
	as_root unshare --net --uts env "XDG_CACHE_HOME=${CACHE%/*}" "$self" --inside "$launcher" "$tests" || failed+=("$launcher")
done
[ ${#failed[@]} = 0 ] || die "failed under ${failed[*]}"
