# shellcheck shell=bash
# Guest kernels, and the module built for them. Source it after common.sh, under set -e.
#
# $CACHE/kernels/NAME holds: vmlinux or vmlinuz, release, build (the KDIR), root/lib/modules, initramfs.cpio.

KERNELS=(6.1 6.12)

# In load order. Soft-RoCE needs crc32_generic in kernels that have it, but does not declare it.
BOOT_MODULES=(virtio_pci virtio_console 9pnet_virtio 9p overlay dummy crc32_generic ib_uverbs rdma_rxe)

need_kernel_packages() {
	need_packages busybox-static binutils cpio gcc kmod libc6-dev libelf1 make pahole xz-utils zstd "$@"
}

need_guest_packages() { need_kernel_packages qemu-system-x86 iproute2 ibverbs-providers util-linux; }

# download_packages NAME...: puts the .deb files in the working directory.
download_packages() {
	say "downloading $* (nothing is installed)"
	apt-get download -q -o APT::Sandbox::User="$(id -un)" "$@" >&2
}

# unpack_source [TAR-OPTION...]: unpacks Debian's Linux 6.12 source in the working directory.
unpack_source() {
	download_packages linux-source-6.12
	say "unpacking into $PWD"
	dpkg-deb --fsys-tarfile ./*.deb | tar -xO ./usr/src/linux-source-6.12.tar.xz |
		tar -xJ --strip-components 1 "$@"
	rm ./*.deb
}

newest_release() {
	apt-cache search --names-only "^linux-headers-${1//./\\.}\.[0-9][^-]*(-[0-9]+)?-amd64\$" |
		sed 's/^linux-headers-//; s/ .*//' | sort -V | tail -n 1
}

# QEMU starts an uncompressed kernel directly, which saves seconds of emulated unpacking.
extract_vmlinux() {
	local sectors offset length unpack=zstd
	sectors=$(od -An -tu1 -j $((0x1f1)) -N 1 "$1")
	read -r offset length < <(od -An -tu4 -j $((0x248)) -N 8 "$1")
	# The last four bytes are the unpacked size.
	dd if="$1" of=payload bs=1M iflag=skip_bytes,count_bytes status=none \
		skip=$(((sectors + 1) * 512 + offset)) count=$((length - 4))
	[ "$(od -An -tx1 -N 1 payload)" != " fd" ] || unpack=xz
	"$unpack" -dc <payload >vmlinux
	rm payload
}

# Packs busybox and BOOT_MODULES. Without their BTF and signatures, modules load much faster.
make_initramfs() {
	local release path name modules=("${BOOT_MODULES[@]}")
	release=$(<release)
	depmod -b root "$release"
	modinfo -b root -k "$release" crc32_generic &>/dev/null || read -ra modules <<<"${modules[*]/crc32_generic/}"
	mkdir -p initramfs/{bin,modules}
	cp /bin/busybox initramfs/bin/
	modprobe -d "$PWD/root" -S "$release" -C /dev/null --show-depends -a "${modules[@]}" |
		sed -n 's/^insmod \(.*[^ ]\) *$/\1/p' | awk '!seen[$0]++' >needed
	while read -r path; do
		name=$(basename "$path" .xz)
		xz -dcf "$path" >"initramfs/modules/$name"
		objcopy -R .BTF "initramfs/modules/$name"
		echo "$name" >>initramfs/modules/order
	done <needed
	(cd initramfs && find . | cpio --quiet -o -H newc -R 0:0) >initramfs.cpio
	rm -r initramfs needed
}

unpack_stock_kernel() {
	local series=$1 release parts image deb
	release=$(newest_release "$series")
	if [ -z "$release" ]; then
		as_root apt-get update -qq >&2
		release=$(newest_release "$series")
	fi
	[ -n "$release" ] || die "apt offers no Linux $series for amd64 here." \
		"Debian 12 with its security archive has ${KERNELS[*]}; Debian 13 has only 6.12 (--kernel 6.12)."
	mapfile -t parts < <(apt-cache depends "linux-headers-$release" |
		awk '$1 == "Depends:" && $2 ~ /^linux-(headers|kbuild)-/ { print $2 }')
	image=linux-image-$release
	apt-cache show "$image" >/dev/null 2>&1 || image+=-unsigned
	download_packages "$image" "linux-headers-$release" "${parts[@]}"

	say "unpacking Linux $release into $PWD"
	mkdir -p root/usr/lib
	ln -s usr/lib root/lib
	for deb in *.deb; do
		dpkg-deb --fsys-tarfile "$deb" | tar -x -C root --keep-directory-symlink \
			--exclude='*/kernel/sound' --exclude='*/kernel/drivers/'{gpu,iio,media,scsi,staging,usb} \
			--exclude='*/kernel/drivers/net/'{ethernet,wireless}
		rm "$deb"
	done
	echo "$release" >release
	ln -s "root/usr/src/linux-headers-$release" build
	sed -i "s|/usr/src/|$PWD/root/usr/src/|" build/Makefile
	ln -sfn "$PWD/build" "root/lib/modules/$release/build"
	extract_vmlinux "root/boot/vmlinuz-$release"
	make_initramfs
}

# prepare_kernel NAME: sets KERNEL_DIR.
prepare_kernel() {
	KERNEL_DIR=$CACHE/kernels/$1
	[ ! -e "$KERNEL_DIR/.complete" ] || return 0
	[[ $1 != debug && $1 != source ]] || die "the $1 kernel is not built yet: run tools/test $1-kernel"
	[[ " ${KERNELS[*]} " == *" $1 "* ]] || die "unknown kernel '$1': choose one of ${KERNELS[*]}"
	[ "$(uname -m)" = x86_64 ] || die "the guest runs this machine's programs, and needs them to be x86-64"
	need_kernel_packages
	make_once "$KERNEL_DIR" unpack_stock_kernel "$1"
}

# Prints the files that the module is built from, relative to the repository.
module_sources() {
	(cd "$REPO" && find kmod uapi/linux \( -name '*.[ch]' -o -name Makefile -o -name Kbuild \) \
		! -name '*.mod.c' | LC_ALL=C sort)
}

copy_module_sources() { module_sources | tar -c -C "$REPO" -T - | tar -x -C "$1"; }

compile_module() {
	say "building the module for Linux $(<"$KERNEL_DIR/release")"
	copy_module_sources .
	make -j "$(nproc)" -C kmod KDIR="$KERNEL_DIR/build" W=1 KCFLAGS=-Werror >log 2>&1 || {
		cat log >&2
		die "the module does not build"
	}
	objcopy --strip-debug -R .BTF kmod/pinfold.ko pinfold.ko
}

# Builds the module for KERNEL_DIR, once for each state of its sources, and sets MODULE_FILE.
prepare_module() {
	local digest
	[ -d "$REPO/kmod" ] || die "there is no kmod/ to build: pass --no-module"
	digest=$(module_sources | (cd "$REPO" && xargs sha256sum) | sha256sum)
	MODULE_FILE=$KERNEL_DIR/pinfold/${digest:0:16}/pinfold.ko
	make_once "${MODULE_FILE%/*}" compile_module
}
