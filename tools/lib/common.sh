# shellcheck shell=bash
# What every script in tools/ needs. Source it.

REPO=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/pinfold
PATH=$PATH:/usr/sbin:/sbin
export REPO CACHE

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }
die() {
	say "$@"
	exit "${DIE_STATUS:-1}"
}

# Prints the comment at the head of the running script.
usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"; }

as_root() {
	if [ "$(id -u)" = 0 ]; then
		"$@"
	else
		command -v sudo >/dev/null || die "this needs root, and there is no sudo: $*"
		sudo "$@"
	fi
}

# need_packages NAME...: installs those of these Debian packages that are missing.
need_packages() {
	local installed name missing=()
	command -v dpkg-query >/dev/null || die "this needs Debian, for the packages $*"
	installed=$(dpkg-query -W -f '${db:Status-Status} ${Package}\n' "$@" 2>/dev/null || true)
	for name; do
		[[ $'\n'$installed$'\n' == *$'\n'"installed $name"$'\n'* ]] || missing+=("$name")
	done
	[ ${#missing[@]} -gt 0 ] || return 0
	say "installing ${missing[*]}"
	as_root apt-get update -qq >&2 || say "apt-get update failed; trying the lists at hand"
	as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -q --no-install-recommends \
		-o DPkg::Lock::Timeout=300 "${missing[@]}" >&2 || die "could not install ${missing[*]}"
}

conda_client() { type -P micromamba || type -P mamba || type -P conda; }

# from_conda_forge FOLDER PACKAGE...: installs the packages in a new folder of the working directory.
from_conda_forge() {
	"$(conda_client)" create -y -q -p "$PWD/$1" --override-channels -c conda-forge "${@:2}" >&2
}

# make_once DIR FUNCTION [ARG...]: unless DIR is complete, runs FUNCTION in a fresh DIR, under a lock.
make_once() {
	local dir=$1
	shift
	[ ! -e "$dir/.complete" ] || return 0
	mkdir -p "${dir%/*}"
	(
		flock -n 9 || { say "waiting for another process to finish $dir" && flock 9; }
		[ ! -e "$dir/.complete" ] || exit 0
		rm -rf "$dir"
		mkdir "$dir"
		cd "$dir" || exit
		"$@"
		touch "$dir/.complete"
	) 9>"$dir.lock"
}
