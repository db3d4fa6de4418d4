#!/usr/bin/env bash
# Runs in the container of each EFA node of jobs/efa_cluster.py, once torch is installed. The AMI has the
# kernel driver; this adds libfabric and the plugin through which NCCL uses it.
set -euo pipefail
version=1.50.0

folder=$(mktemp -d)
curl -fsS --retry 3 "https://efa-installer.amazonaws.com/aws-efa-installer-$version.tar.gz" | tar -xz -C "$folder"
cd "$folder/aws-efa-installer"
sudo DEBIAN_FRONTEND=noninteractive ./efa_installer.sh --yes --skip-kmod --skip-limit-conf --no-verify
cd /
sudo rm -rf "$folder"

# The plugin opens libcudart.so, which torch's wheels have only under a name with a version.
wheels=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/nvidia
sudo ln -sf "$wheels"/*/lib/libcudart.so.* /usr/lib/libcudart.so
sudo ldconfig

# A node that cannot use EFA fails here, before it joins the cluster.
/opt/amazon/efa/bin/fi_info -p efa > /dev/null
python -c 'import ctypes, os; ctypes.CDLL("libcudart.so"); ctypes.CDLL(os.environ["NCCL_NET_PLUGIN"])'
