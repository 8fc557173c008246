#!/usr/bin/env bash
# Everything that needs a real GPU, with no network: builds in place, then runs the checks, the cuda tests,
# compute-sanitizer and both benchmarks. Usage: tools/gpu_run.sh [RESULTS_FOLDER]
#
# Each step has a time limit, and the limits add up to under 8 minutes. A failed step does not stop the later ones.
set -u
cd "$(dirname "$0")/.."
card=$(python -c 'import torch; print(torch.cuda.get_device_name())' 2>/dev/null) || {
  echo "torch finds no GPU on this machine." >&2
  exit 1
}
results=${1:-runs/gpu}/${card// /-}
mkdir -p "$results"
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
echo "$card" >"$results/summary.txt"

step() { # NAME SECONDS COMMAND...
  local start=$SECONDS verdict=ok
  timeout -k 2 "$2" "${@:3}" >"$results/$1.log" 2>&1 || verdict="FAILED (exit $?)"
  printf '%-10s %4d s  %s\n' "$1" $((SECONDS - start)) "$verdict" | tee -a "$results/summary.txt"
  [[ $verdict == ok ]] || { tail -n 20 "$results/$1.log" && false; }
}

sanitize() { # TOOL. Without torch's cache, every tensor is an allocation of its own, with edges to overstep.
  step "$1" 120 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$1" --error-exitcode 1 \
    --kernel-name kns=fastdet python -m fastdet check --device cuda
}

step build 80 python setup.py build_ext --inplace || exit 1

# Side by side, since nothing here is timed.
step info 120 python -m fastdet info &
step check 120 python -m fastdet check &
step tests 120 env OMP_NUM_THREADS=2 python -m pytest -q -n 8 -k '(cuda or gpu) and not emulat' --ignore tests/toolchain &
for tool in memcheck racecheck synccheck; do sanitize $tool & done
wait

step fps 100 python benchmarks/fps.py --device cuda
step ops 165 python benchmarks/ops.py --device cuda --seconds 0.5 --out "$results"

cat "$results/fps.log" "$results/ops.log" "$results/summary.txt"
! grep -q FAILED "$results/summary.txt"
