# `cargo xtask package` defines the systrace_ macros, and has built the programs already.
%global __os_install_post %{nil}
%global _build_id_links none
%global _build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm
%global debug_package %{nil}
# Every rpm can read this.
%global _binary_payload w6.gzdio
%global units systrace.service systrace-ship.service systrace-watch.service

Name: systrace
Version: %{systrace_version}
Release: 1
Summary: %{systrace_summary}
License: %{systrace_license}
AutoReqProv: no
Requires: glibc >= %{systrace_glibc}
Requires(post): shadow-utils

%description
%{systrace_summary}.

%install
cp -a %{systrace_root}/. %{buildroot}
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions

%post
getent group systrace >/dev/null || groupadd --system systrace
# Tracing every job of a host is the operator's decision, so this only restarts what runs.
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload
  systemctl try-restart %{units}
fi

%preun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
  systemctl disable --now %{units}
fi

%files
%dir /etc/systrace
%config(noreplace) /etc/systrace/config.toml
/usr/bin/*
/usr/lib/systemd/system/*
/usr/lib/systrace
/usr/lib/sysusers.d/*
/usr/share/bash-completion/completions/*
/usr/share/doc/systrace
/usr/share/fish/vendor_completions.d/*
/usr/share/man/man1/*
/usr/share/systrace
/usr/share/zsh/site-functions/*
