# shellcheck shell=bash
# Building a guest kernel from source. Source it after kernel.sh, under set -e.

# compile_kernel TREE WANTED: fills the working directory as kernel.sh describes.
compile_kernel() {
	local tree=$1
	echo "$2" >wanted
	say "building Linux $(make -s -C "$tree" kernelversion) in $tree: 10 to 20 minutes of one CPU"
	KCONFIG_CONFIG=.config.next make -s -C "$tree" tinyconfig >/dev/null
	KCONFIG_CONFIG=.config.next env -C "$tree" scripts/kconfig/merge_config.sh -m .config.next "$PWD/wanted" >/dev/null
	mv "$tree/.config.next" "$tree/.config"
	make -s -C "$tree" olddefconfig
	grep '^CONFIG' wanted | grep -vxFf "$tree/.config" >refused || true
	[ ! -s refused ] || say "it does not take $(xargs <refused)"
	make -C "$tree" -j "${JOBS:-$(nproc)}" bzImage modules |
		awk '/^  CC/ && ++n % 100 == 0 { print n " files compiled"; fflush() }' >&2
	make -s -C "$tree" INSTALL_MOD_PATH="$PWD/root" modules_install
	cp "$tree/include/config/kernel.release" release
	# With KASAN, an uncompressed kernel faults at its entry point.
	cp "$tree/arch/x86/boot/bzImage" vmlinuz
	ln -s "$tree" build
	make_initramfs
}

# build_small_kernel NAME TREE [CONFIG...]: builds it unless it is up to date, and sets KERNEL_DIR.
build_small_kernel() {
	local wanted
	KERNEL_DIR=$CACHE/kernels/$1
	wanted=$(echo "# $2 $(make -s -C "$2" kernelversion)" && cat "$REPO/tools/lib/small-kernel.config" "${@:3}")
	cmp -s - "$KERNEL_DIR/wanted" <<<"$wanted" || rm -f "$KERNEL_DIR/.complete"
	need_kernel_packages bc bison flex libelf-dev
	make_once "$KERNEL_DIR" compile_kernel "$2" "$wanted"
}
