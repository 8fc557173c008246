#!/usr/bin/env bash
# Builds one manylinux wheel in dist/, for every Python from 3.10 and every GPU from sm_61 to sm_120.
# Needs micromamba; no GPU or compiler. Arguments go to `pip wheel`.
set -euo pipefail
cd "$(dirname "$0")/.."

# CUDA 12.8 and 12.9 alone know both ends of that range. The old glibc is torch's own, so the wheel loads where torch does.
export CUDA_HOME=$PWD/build/cuda12
export CXX=$CUDA_HOME/bin/g++
[[ -x $CXX ]] || micromamba create -y -p "$CUDA_HOME" -c conda-forge cuda-nvcc=12.9 gxx=12 sysroot_linux-64=2.28
# This GCC would write its own folder into each module's search path for libraries.
sed -i 's/%{!static:-rpath [^}]*}//' "$CUDA_HOME"/lib/gcc/*/*/specs

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
TORCH_CUDA_ARCH_LIST="6.1;7.0;7.5;8.0;9.0;10.0;12.0" pip wheel --no-deps --wheel-dir "$scratch" "$@" .

# auditwheel checks the symbols that the modules need, and gives the wheel the oldest manylinux tag that has them all.
python -m venv "$scratch/audit"
"$scratch/audit/bin/pip" install -q auditwheel patchelf
PATH=$scratch/audit/bin:$PATH auditwheel repair --exclude 'libtorch*' --wheel-dir dist "$scratch"/fastdet-*.whl
