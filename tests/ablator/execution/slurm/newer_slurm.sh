#!/usr/bin/env bash
# The cluster tests against the SLURM of Debian unstable, in a chroot. Needs Debian and root, and is not part of CI.
#   newer_slurm.sh DIR [PYTEST ARGUMENTS...]
# SUITE=trixie selects another Debian suite.
# DIR gets the chroot, about 500 MB, and is reused. The mounts end with the script.
set -euo pipefail
root=$(realpath -m -- "${1:?usage: newer_slurm.sh DIR [PYTEST ARGUMENTS...]}")
shift
cd "$(dirname "$0")/../../../.."

if [[ ! -x $root/usr/sbin/slurmctld ]]; then
  command -v debootstrap >/dev/null || apt-get install -qqy debootstrap
  # python3 is there for the libraries that the checkout's own Python needs.
  debootstrap --variant=minbase --include=slurmctld,slurmd,slurm-client,munge,python3 "${SUITE:-sid}" "$root"
fi
cp /etc/hosts /etc/resolv.conf "$root/etc"
printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$root/usr/sbin/policy-rc.d" # packages start no service

python=$(.venv/bin/python -c 'import sys; print(sys.base_prefix)')
[[ $python != /usr ]] || { echo "make .venv from a Python that lies outside /usr/bin" >&2; exit 1; }
exec unshare --mount bash -euc '
  root=$1 python=$2; shift 2
  for path in /proc /sys /dev "$python" "$PWD" "$(realpath .venv)"; do
    mkdir -p "$root$path"
    mount --rbind "$path" "$root$path"
  done
  exec chroot "$root" env -C "$PWD" LD_LIBRARY_PATH="$python/lib" bash -c "slurmd -V; exec .venv/bin/pytest \"\$@\"" - "$@"
' - "$root" "$python" "${@:-tests/ablator/execution/slurm}"
