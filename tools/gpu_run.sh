#!/usr/bin/env bash
# Everything that needs a real GPU, with no network, most valuable first. A failed step does not stop the later ones.
# Usage: tools/gpu_run.sh [RESULTS_FOLDER]
#
# It leaves log.txt, summary.txt and the GPU's .jsonl file, which benchmarks/publish.py takes. Wheels in wheels/ are used
# without being installed. These variables adjust it:
#   FASTDET_GPU_STEPS     some of: build check fps kernels training commands calls ops hosts tests (default: all)
#   FASTDET_GPU_SECONDS   when every step must have ended (default: 1200)
#   FASTDET_GPU_IMAGES    a folder of JPEG photographs, in place of generated pictures
#   FASTDET_GPU_PROGRAMS  a folder of the kernel benchmark's programs, if they are built already
#   FASTDET_COMMIT        the commit to record, in a copy without .git
set -u
results=$(realpath -m "${1:-runs/gpu}")
cd "$(dirname "$0")/.."
all="build check fps kernels training commands calls ops hosts tests"
steps=${FASTDET_GPU_STEPS:-$all}
for name in $steps; do
  [[ " $all " == *" $name "* ]] || { echo "FASTDET_GPU_STEPS takes any of: $all; got $name" >&2 && exit 1; }
done
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}:$scratch/site PYTHONUNBUFFERED=1
for wheel in wheels/*.whl; do [[ -f $wheel ]] && python -m zipfile -e "$wheel" "$scratch/site"; done
gpu=$(python -c 'import torch; print(torch.cuda.get_device_name())' 2>/dev/null) || {
  echo "torch finds no GPU on this machine." >&2
  exit 1
}
python -c 'import imagecodecs, msgspec' 2>/dev/null || {
  echo "imagecodecs or msgspec is missing. docs/benchmarks.md has the command that fetches wheels for a machine with no network." >&2
  exit 1
}
mkdir -p "$results"
echo "$gpu" | tee "$results/summary.txt" >"$results/log.txt"

wants() { [[ " $steps " == *" $1 "* ]]; }

step() { # NAME SECONDS COMMAND... At its limit a benchmark is interrupted, and has 15 s to profile what it has timed.
  local start=$SECONDS left=$((${FASTDET_GPU_SECONDS:-1200} - 15 - SECONDS)) log=$scratch/$1.log verdict=ok
  echo "==== $1" >"$log"
  if ((left < 5)); then
    verdict="FAILED (no time left)"
  else
    timeout -s INT -k 15 $(($2 < left ? $2 : left)) "${@:3}" >>"$log" 2>&1 || verdict="FAILED (exit $?)"
  fi
  flock "$results/log.txt" cat "$log" >>"$results/log.txt"
  printf '%-26s %4d s  %s\n' "$1" $((SECONDS - start)) "$verdict" | tee -a "$results/summary.txt"
  [[ $verdict == ok ]] || { tail -n 12 "$log" && false; }
}

# Steps that time nothing run side by side. What they tune on a busy GPU must not be remembered for the timed ones.
beside() { FASTDET_CACHE=$scratch/cache XDG_CACHE_HOME=$scratch/cache OMP_NUM_THREADS=2 step "$@" & }

suite() { # NAME SECONDS OPTION...
  step "$1" "$2" python benchmarks/run.py "$1" --device cuda --out "$results" "${@:3}"
}

images=(${FASTDET_GPU_IMAGES:+--images "$FASTDET_GPU_IMAGES"})
fps=(python benchmarks/fps.py --device cuda --out "$results" "${images[@]}")

if wants build; then step build 300 python setup.py build_ext --inplace || exit 1; fi

if wants check; then
  beside info 90 python -m fastdet info
  beside check 90 python -m fastdet check --device cuda
  for model in afe-ssd300 rmfe-ssd300 hr-cascade-rcnn-w18; do
    beside "train-$model" 90 python -m fastdet train $model --data demo --out "$scratch/$model" --no-pretrained \
      --steps 6 --workers 0 --set validations=0
  done
fi
# With as many threads as the timed run, since their number is part of the key of torch.compile's cache.
if wants fps; then step compile 300 "${fps[@]}" --compile-only & fi
wait

if wants fps; then step fps 400 "${fps[@]}" --compile-jobs 0 --seconds 1.5; fi
if wants kernels; then suite kernels 150 ${FASTDET_GPU_PROGRAMS:+--programs "$FASTDET_GPU_PROGRAMS"}; fi
if wants training; then suite training 200 'step-*' run 'loader-*'; fi
if wants commands; then suite commands 90 --rounds 1 "${images[@]}"; fi
if wants calls; then suite calls 60; fi
if wants ops; then suite ops 300; fi
if wants hosts; then
  suite detectors 60 --peers torchvision
  suite hosts 150
fi

if wants tests; then
  beside tests 180 python -m pytest -q -n 8 tests/ops tests/nn tests/models tests/training/test_graphs.py \
    -k '(cuda or gpu or more_than_32_shapes) and not (emulat or gpu_path or compile)'
  for tool in memcheck racecheck synccheck; do
    # Without torch's cache, every tensor is an allocation of its own, with edges to overstep.
    beside $tool 180 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $tool --error-exitcode 1 \
      --kernel-name kns=fastdet python -m fastdet check --device cuda --no-graphs
  done
  wait
fi

grep -s '^|' "$scratch/fps.log"
cat "$results/summary.txt"
! grep -q FAILED "$results/summary.txt"
