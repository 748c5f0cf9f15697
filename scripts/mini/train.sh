#!/usr/bin/env bash
# Makes the built-in model, WORK/mini.safetensors, in about 90 minutes on two cores. Repeating the command resumes it.
#
#   python scripts/mini/shrink.py /usr/share/openclipart/png SOURCES
#   scripts/mini/train.sh SOURCES WORK [flags for `detfill train`]
#
# DETFILL and PYTHON name the programs.
set -euo pipefail
here=$(dirname "$0") sources=${1:?the folder that shrink.py wrote} work=${2:?a folder to work in}
detfill=${DETFILL:-detfill} python=${PYTHON:-python3} flags=("${@:3}")
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

# A root of one size, with so many clip-art pictures and so many scenes of shapes.
root() {
  local root=$work/root$1 made=$work/pictures$1
  [ -e "$root/finished" ] && return
  "$python" "$here/pictures.py" clipart "$sources" "$made" "$2"
  "$detfill" prepare "$made/colour" "$root" --size "$1" --line-art "pysimp=$made/plain"
  "$python" "$here/pictures.py" sparse "$root"
  "$python" "$here/pictures.py" shapes "$root" "$1" "$3"
  touch "$root/finished"
}

# One run of configs/mini.yaml: its seed, its root, and the keys that it changes.
stage() {
  local changes=("${@:3}")
  "$detfill" train --config mini --seed "$1" --data "$work/$2" --out "$work/stage$1" "${changes[@]/#/--set=}" "${flags[@]}"
}

root 128 8000 3000
root 256 1600 1400
"$python" "$here/pictures.py" join "$work/root128" "$work/root256" "$work/both"

# The basics are cheapest to learn at 64 px.
stage 1 root128 training.n_steps=11000 training.accumulate_grad_batches=1 data.train.batch_size=6 \
  data.dataset_config.{image_size=64,size_step=null} model.BB.optimizer.{optimizer=Adam,lr=1.5e-3} \
  model.BB.lr_scheduler.{warmup_steps=200,min_lr=8e-4}

# A network this narrow ties its norms to the size that it sees, so every update has both sizes.
stage 2 both training.n_steps=42000 model.model_load_path="$work/stage1/model.safetensors" \
  model.BB.optimizer.lr=3e-3 model.BB.lr_scheduler.min_lr=3e-5

"$detfill" convert "$work/stage2/model.safetensors" "$work/mini.safetensors" --dtype f16 --size 128 --force
