#!/usr/bin/env bash
# Builds dist/fastdet-*.whl for the active Python, with kernels for sm_61 to sm_120. Needs micromamba; no GPU or compiler.
set -euo pipefail
cd "$(dirname "$0")/.."

# CUDA 12.8 and 12.9 alone know both ends of that range. The old glibc is torch's own, so the wheel loads where torch does.
export CUDA_HOME=$PWD/build/cuda12
export CXX=$CUDA_HOME/bin/g++
[[ -x $CXX ]] || micromamba create -y -p "$CUDA_HOME" -c conda-forge cuda-nvcc=12.9 gxx=12 sysroot_linux-64=2.28
# This GCC would write its own folder into each module's search path for libraries.
sed -i 's/%{!static:-rpath [^}]*}//' "$CUDA_HOME"/lib/gcc/*/*/specs

TORCH_CUDA_ARCH_LIST="6.1;7.0;7.5;8.0;9.0;10.0;12.0" pip wheel --no-deps --wheel-dir dist "$@" .
