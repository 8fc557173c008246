#!/usr/bin/env bash
# Everything that needs a real GPU, with no network and no pycocotools, most valuable first: builds in place, checks,
# trains, replays many shapes, benchmarks, and runs the cuda tests and compute-sanitizer.
# Usage: tools/gpu_run.sh [RESULTS_FOLDER]
#
# On a machine without pydantic, bring its wheels in wheels/; the script prints the command that fetches them.
# Each step has a time limit, and all end within FASTDET_GPU_SECONDS (570). A failed step does not stop the later ones.
set -u
cd "$(dirname "$0")/.."
card=$(python -c 'import torch; print(torch.cuda.get_device_name())' 2>/dev/null) || {
  echo "torch finds no GPU on this machine." >&2
  exit 1
}
results=${1:-runs/gpu}/${card// /-}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$results"
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
for wheel in wheels/*.whl; do [[ -f $wheel ]] && python -m zipfile -e "$wheel" "$scratch/site"; done
PYTHONPATH+=:$scratch/site
python -c 'import pydantic' 2>/dev/null || {
  version=$(python -c 'import sys; print("%d.%d" % sys.version_info[:2])')
  echo "pydantic is missing. Where there is a network, run this and bring wheels/ along:" >&2
  echo "  pip download -d wheels --only-binary=:all: --python-version $version --platform manylinux2014_x86_64 pydantic wrapt" >&2
  exit 1
}
echo "$card" >"$results/summary.txt"

step() { # NAME SECONDS COMMAND...
  local start=$SECONDS left=$((${FASTDET_GPU_SECONDS:-570} - SECONDS)) verdict=ok
  if ((left < 5)); then
    verdict="FAILED (no time left)" && : >"$results/$1.log"
  else
    timeout -k 2 $(($2 < left ? $2 : left)) "${@:3}" >"$results/$1.log" 2>&1 || verdict="FAILED (exit $?)"
  fi
  printf '%-26s %4d s  %s\n' "$1" $((SECONDS - start)) "$verdict" | tee -a "$results/summary.txt"
  [[ $verdict == ok ]] || { tail -n 20 "$results/$1.log" && false; }
}

train() { # MODEL
  step "train-$1" 70 python -m fastdet train "$1" --data demo --out "$scratch/$1" --no-pretrained --steps 6 \
    --workers 0 --set validations=0
}

sanitize() { # TOOL. Without torch's cache, every tensor is an allocation of its own, with edges to overstep.
  step "$1" 120 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$1" --error-exitcode 1 \
    --kernel-name kns=fastdet python -m fastdet check --device cuda --no-graphs
}

step build 120 python setup.py build_ext --inplace || exit 1

# Side by side wherever nothing is timed.
step info 70 python -m fastdet info &
step check 70 python -m fastdet check --device cuda &
step shapes 70 python -m pytest -q tests/models/test_optimized.py -k more_than_32_shapes &
for model in afe-ssd300 rmfe-ssd300 hr-cascade-rcnn-w18; do train $model & done
wait

step fps 130 python benchmarks/fps.py --device cuda --seconds 2
step kernels 90 python benchmarks/kernels.py
# A cold torch.compile of each case would take longer than all the rest.
step ops 80 python benchmarks/ops.py --device cuda --seconds 0.3 --peers torchvision eager --out "$results"
if python -c 'import wrapt' 2>/dev/null; then
  step hosts 40 python benchmarks/hosts.py --device cuda --hosts torchvision --seconds 0.5
else
  echo "hosts: not run, as wheels/ lacks wrapt" | tee -a "$results/summary.txt"
fi

step tests 120 env OMP_NUM_THREADS=2 python -m pytest -q -n 8 tests/ops tests/nn tests/models \
  -k '(cuda or gpu) and not (emulat or gpu_form or compile or more_than_32_shapes)' &
for tool in memcheck racecheck synccheck; do sanitize $tool & done
wait

cat "$results"/{fps,kernels,ops}.log "$results/summary.txt"
! grep -q FAILED "$results/summary.txt"
