# shellcheck shell=bash
# Getting a Rust toolchain. Source it after common.sh.

PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin

has_rust() {
	local needed found
	needed=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$REPO/Cargo.toml")
	command -v cargo >/dev/null && found=$(rustc --version 2>/dev/null) || return 1
	found=${found#rustc }
	printf '%s\n' "$needed" "${found%% *}" | sort --version-sort --check=quiet
}

# Installs a toolchain, unless there is one that can build the crate.
need_rust() {
	command -v cc >/dev/null || need_packages gcc libc6-dev
	! has_rust || return 0
	need_packages ca-certificates
	if ! command -v rustup >/dev/null && grep -qx VERSION_CODENAME=bookworm /etc/os-release; then
		# Debian 12 has no rustup, but keeps a recent Rust under this name.
		need_packages cargo-web
	else
		command -v rustup >/dev/null || need_packages rustup
		say "installing stable Rust with rustup"
		rustup toolchain install stable --profile minimal --component clippy,rustfmt >&2
		export RUSTUP_TOOLCHAIN=stable
	fi
	hash -r
	has_rust || die "Rust is still older than Cargo.toml's rust-version: see https://rustup.rs"
}
