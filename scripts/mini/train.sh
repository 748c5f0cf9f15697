#!/usr/bin/env bash
# Makes a small model that can be built in, WORK/mini.safetensors. Repeating the command resumes it.
#
#   python scripts/mini/shrink.py /usr/share/openclipart/png SOURCES
#   scripts/mini/train.sh SOURCES WORK [flags for `detfill train`]
#
# PICTURES and STEPS scale the data and the training, in percent. DETFILL and PYTHON name the programs.
set -euo pipefail
here=$(dirname "$0") sources=${1:?the folder that shrink.py wrote} work=${2:?a folder to work in}
detfill=${DETFILL:-detfill} python=${PYTHON:-python3} flags=("${@:3}")
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

scaled() { echo $((($1 * $2 + 99) / 100)); }

# A root of one size, with so many clip-art pictures and so many scenes of shapes.
root() {
  local root=$work/root$1 made=$work/pictures$1
  [ -e "$root/finished" ] && return
  "$python" "$here/pictures.py" clipart "$sources" "$made" "$(scaled "$2" "${PICTURES:-100}")"
  "$detfill" prepare "$made/colour" "$root" --size "$1" --line-art "pysimp=$made/plain"
  "$python" "$here/pictures.py" sparse "$root"
  "$python" "$here/pictures.py" shapes "$root" "$1" "$(scaled "$3" "${PICTURES:-100}")"
  touch "$root/finished"
  echo "root$1 is made after $SECONDS s"
}

# Trains on from the last stage: size, batch, steps, warm-up steps, first and last learning rate.
stage() {
  local out=$work/stage$((++stages))
  "$detfill" train --config "$here/config.yaml" --data "$work/root$1" --out "$out" --precision fast --seed "$stages" \
    --set "data.dataset_config.image_size=$1" --set "data.train.batch_size=$2" \
    --set "training.n_steps=$(scaled "$3" "${STEPS:-100}")" --set "model.BB.lr_scheduler.warmup_steps=$4" \
    --set "model.BB.optimizer.lr=$5" --set "model.BB.lr_scheduler.min_lr=$6" ${model:+--init "$model"} "${flags[@]}"
  model=$out/model.safetensors
  "$detfill" convert "$model" "$work/stage$stages.safetensors" --dtype f16 --size 256
  echo "stage $stages is trained after $SECONDS s"
}

root 128 14000 5000
root 256 4500 3000

# A run has one size. The sizes take turns as the rate falls, so that the model keeps both.
stages=0 model=
stage 128 32 8000 200 1.5e-3 5e-4
stage 256 12 3000 40 6e-4 2e-4
stage 128 32 3000 40 3e-4 4e-5
stage 256 12 800 40 8e-5 1e-5
stage 128 32 200 40 2e-5 2e-6
cp "$work/stage$stages.safetensors" "$work/mini.safetensors"
