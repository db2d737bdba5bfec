# For tools/install --rpms, which builds the files and lays them out in the folder "staged".
%bcond_without library

# The same packages serve every distribution, and RHEL 8's rpm reads them.
%global _binary_payload w6.xzdio
%global _binary_filedigest_algorithm 8
%global _build_id_links none
%global debug_package %{nil}
%global __os_install_post %{nil}
%global __provides_exclude_from ^/usr/lib/pinfold/
%global __requires_exclude_from ^/usr/src/

Name: pinfold
Version: %{pinfold_version}
Release: 1
Summary: Memory-registration cache for RDMA (command)
License: MIT OR Apache-2.0
Group: Productivity/Networking/Other
Recommends: libibverbs
Suggests: pinfold-dkms

%description
The pinfold command runs unmodified MPI, UCX, libfabric and verbs programs
on the cache. It also checks a node's set-up, shows the caches of running
processes, and times transfers on cached keys.

%package -n libpinfold
Summary: Memory-registration cache for RDMA (shared library)
Group: System/Libraries
Recommends: libibverbs
Suggests: libfabric
Suggests: pinfold-dkms

%description -n libpinfold
pinfold caches the keys of registered memory for communication libraries,
and stops handing them out when the pages behind an address change.

%package -n libpinfold-devel
Summary: Memory-registration cache for RDMA (development files)
Group: Development/Libraries/C and C++
Requires: libpinfold%{?_isa} = %{version}-%{release}
Provides: libpinfold-static = %{version}-%{release}

%description -n libpinfold-devel
The C headers, the static library, and the pkg-config and CMake files of
libpinfold.

%package dkms
Summary: Memory-registration cache for RDMA (kernel module)
Group: System/Kernel
License: GPL-2.0-only OR MIT
BuildArch: noarch
Requires: dkms >= 3.0
Requires: gcc
Requires: kmod
Requires: make
Requires(preun): dkms
Requires(preun): kmod

%description dkms
The module pins and watches memory for libpinfold, and registers it with
RDMA devices. With it, every kind of memory can be cached, and a hit makes
no system call. DKMS builds it for each installed kernel that has headers.

%prep

%build

%install
mkdir -p %{buildroot}
cp -a "%{staged}/." %{buildroot}
cd %{buildroot}
install -D -m 644 -t usr/share/licenses/pinfold-dkms "%{_sourcedir}/LICENSE-MIT"
%if %{with library}
for name in pinfold libpinfold; do
	install -D -m 644 -t usr/share/licenses/$name "%{_sourcedir}"/LICENSE-*
done
# rpm reads the dependencies only of files that may be executed.
chmod 755 usr/lib/pinfold/*.so
strip --strip-unneeded usr/bin/pinfold usr/lib/pinfold/*.so usr/lib64/libpinfold.so.%{version}
gzip -9n usr/share/man/man1/*
%endif

%post -n libpinfold -p /sbin/ldconfig

%postun -n libpinfold -p /sbin/ldconfig

%posttrans dkms
# In an upgrade the old package is removed after the new one's post script, and before this one.
[ -n "$(dkms status -m pinfold -v %{version})" ] || dkms add -m pinfold -v %{version}
for kernel in /lib/modules/*; do
	[ ! -d "$kernel/build" ] || dkms install -m pinfold -v %{version} -k "${kernel##*/}"
done
modprobe pinfold || echo "pinfold: the module is not loaded; see /usr/share/doc/pinfold-dkms/install.md" >&2

%preun dkms
if [ -d /sys/module/pinfold ] && ! rmmod pinfold 2>/dev/null; then
	echo "pinfold: the module is in use, and stays loaded until rmmod or a reboot" >&2
fi
dkms remove -m pinfold -v %{version} --all || :

%files dkms
%license /usr/share/licenses/pinfold-dkms
%doc /usr/share/doc/pinfold-dkms
/usr/lib/modules-load.d/pinfold.conf
/usr/lib/udev/rules.d/60-pinfold.rules
/usr/src/pinfold-%{version}

%if %{with library}
%files
%license /usr/share/licenses/pinfold
%doc /usr/share/man/man1/*
/usr/bin/pinfold
/usr/lib/pinfold
/usr/share/bash-completion
/usr/share/fish
/usr/share/zsh

%files -n libpinfold
%license /usr/share/licenses/libpinfold
/usr/lib64/libpinfold.so.*

%files -n libpinfold-devel
/usr/include/*
/usr/lib64/cmake/pinfold
/usr/lib64/libpinfold.a
/usr/lib64/libpinfold.so
/usr/lib64/pkgconfig/pinfold.pc
%endif
