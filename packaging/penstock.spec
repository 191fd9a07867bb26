# `make rpm` builds this. It uses only rpm's own macros, so that the tests can build it on Debian.

# Penstock is tested without link-time optimisation.
%global _lto_cflags %{nil}
%global _unpackaged_files_terminate_build 1
%global units %{_prefix}/lib/systemd/system

Name:           penstock
Version:        0.2.0
Release:        1%{?dist}
Summary:        RDMA storage server and client
License:        Apache-2.0
Source0:        penstock-%{version}.tar.gz

BuildRequires:  gcc
BuildRequires:  glibc-devel
BuildRequires:  isa-l-devel
BuildRequires:  jansson-devel
BuildRequires:  libmicrohttpd-devel
BuildRequires:  librbd-devel
BuildRequires:  liburing-devel
BuildRequires:  libyaml-devel
BuildRequires:  meson
BuildRequires:  nbdkit-devel
BuildRequires:  ninja-build
BuildRequires:  openssl-devel
BuildRequires:  pkgconf-pkg-config
BuildRequires:  rdma-core-devel
BuildRequires:  scdoc
BuildRequires:  systemd-devel

# NFS version 3 needs rpcbind, and statd from nfs-utils.
Requires:       nfs-utils
Requires:       rpcbind
Suggests:       librbd1
Suggests:       pacemaker
Suggests:       resource-agents

%description
Penstock serves disks over NVMe over Fabrics, iSER, SRP and iSCSI, and
directories over NFS/RDMA, from an ordinary process. It is also a client for
all of them.

%package -n libpenstock
Summary:        RDMA storage client library

%description -n libpenstock
This library reaches disks over NVMe over Fabrics, iSER, SRP and iSCSI, and
files over NFS/RDMA.

%package -n libpenstock-devel
Summary:        RDMA storage client library (development files)
Requires:       libpenstock%{?_isa} = %{version}-%{release}

%description -n libpenstock-devel
This package has the header and the manual page of Penstock's client library.

%package -n nbdkit-penstock-plugin
Summary:        RDMA storage client for nbdkit
Requires:       libpenstock%{?_isa} = %{version}-%{release}
Requires:       nbdkit-server%{?_isa}

%description -n nbdkit-penstock-plugin
With this plugin, nbdkit serves NVMe, iSER, SRP, iSCSI and NFS storage
over NBD.

%prep
%setup -q

%build
%set_build_flags
meson setup build --prefix=%{_prefix} --libdir=%{_libdir} --libexecdir=%{_libexecdir} \
    -Dauto_features=enabled
ninja -C build %{?_smp_mflags}

%install
DESTDIR=%{buildroot} meson install -C build --no-rebuild --quiet
install -D -m 600 packaging/penstock.yaml %{buildroot}%{_sysconfdir}/penstock/penstock.yaml

%check
build/penstock check packaging/penstock.yaml

# Hosts lose their disks while the server is down, so an upgrade restarts it only in place.
# Removal leaves /var/lib/penstock, which holds the disks' identities.
%post
[ ! -d /run/systemd/system ] || systemctl daemon-reload || :
[ "$1" = 1 ] || %{_libexecdir}/penstock/after-upgrade || :

%preun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl stop penstock.service 'penstock@*.service' penstock-srp-attach.service || :
    systemctl disable penstock.service penstock@.service penstock-srp-attach.service || :
fi

%postun
[ ! -d /run/systemd/system ] || systemctl daemon-reload || :

%post -n libpenstock -p /sbin/ldconfig

%postun -n libpenstock -p /sbin/ldconfig

%files
%license LICENSE
%doc %{_datadir}/doc/penstock
%dir %{_sysconfdir}/penstock
%config(noreplace) %{_sysconfdir}/penstock/penstock.yaml
%{_bindir}/penstock
%{_datadir}/bash-completion
%{_datadir}/penstock
%{_libexecdir}/penstock
%{_mandir}/man1/penstock.1*
%{_mandir}/man5/penstock.yaml.5*
%{_prefix}/lib/ocf
%{units}/penstock.service
%{units}/penstock@.service
%{units}/penstock-srp-attach.service

%files -n libpenstock
%license LICENSE
%{_libdir}/libpenstock.so.0
%{_libdir}/libpenstock.so.%{version}

%files -n libpenstock-devel
%{_includedir}/penstock.h
%{_libdir}/libpenstock.so
%{_libdir}/pkgconfig/penstock.pc
%{_mandir}/man3/libpenstock.3*

%files -n nbdkit-penstock-plugin
%{_libdir}/nbdkit/plugins/nbdkit-penstock-plugin.so
%{_mandir}/man1/nbdkit-penstock-plugin.1*

%changelog
* Sat Jan 02 2027 The Penstock project <penstock@example.org> - 0.2.0-1
- See CHANGELOG.md.
