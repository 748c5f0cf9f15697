#!/usr/bin/env bash
# Trains the built-in model, WORK/mini.safetensors, in about three and a half hours on two cores. Repeating the command resumes it.
#
#   python scripts/mini/shrink.py /usr/share/openclipart/png SOURCES
#   scripts/mini/train.sh SOURCES WORK [flags for `detfill train`]
#
# DETFILL and PYTHON name the programs.
set -euo pipefail
here=$(dirname "$0") sources=${1:?the folder that shrink.py wrote} work=${2:?a folder to work in}
detfill=${DETFILL:-detfill} python=${PYTHON:-python3} flags=("${@:3}")
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

pictures() { "$python" "$here/pictures.py" "$@"; }

# A root: its name, its size, the kind and number of its clip-art pictures, and those of its scenes if it has any.
root() {
  local root=$work/$1 made=$work/$1-pictures
  pictures "$3" "$sources" "$made" "$4"
  "$detfill" prepare "$made/colour" "$root" --size "$2" --line-art "pysimp=$made/plain"
  pictures sparse "$root"
  [ $# = 4 ] || pictures "$5" "$root" "$2" "$6"
}

if [ ! -e "$work/prepared" ]; then
  root small 128 clipart 8000 shapes 3000
  root large 256 clipart 1600 shapes 1400
  root large-shapes 256 clipart 800 shapes 2400
  root large-few 256 clipart 400 few-shapes 2200
  root small-pages 128 pages 3000
  root large-pages 256 pages 900
  pictures join "$work/small" "$work/large" "$work/both"
  pictures join "$work/small" "$work/large" "$work/more-shapes"
  pictures shapes "$work/more-shapes" 128 7000
  pictures warm-cool "$work/warm-cool" 64 4000
  pictures shapes "$work/tiny-shapes" 64 5000
  pictures join "$work/small" "$work/large-shapes" "$work/both-shapes"
  pictures join "$work/small" "$work/large-few" "$work/both-few"
  pictures join "$work/small-pages" "$work/large-pages" "$work/pages"
  pictures join "$work/both-few" "$work/pages" "$work/all"
  pictures few-shapes "$work/few" 128 12000
  pictures join "$work/few" "$work/all" "$work/all-few"
  pictures apart "$work/small-apart" 128 10000
  pictures apart "$work/large-apart" 256 3000
  pictures join "$work/large-apart" "$work/all" "$work/all-large-apart"
  pictures join "$work/small-apart" "$work/all-large-apart" "$work/all-apart"
  pictures join "$work/large-apart" "$work/pages" "$work/pages-large-apart"
  pictures join "$work/small-apart" "$work/pages-large-apart" "$work/pages-apart"
  touch "$work/prepared"
fi

# One run of configs/mini.yaml, from the model of the one before: its number, its root, its steps, the keys that it changes.
stage() {
  local changes=("${@:4}") start=()
  [ "$1" = 1 ] || start=(--init "$work/stage$(($1 - 1))/model.safetensors")
  "$detfill" train --config mini --seed "$1" --data "$work/$2" --out "$work/stage$1" --max-steps "$3" \
    "${start[@]}" --set "training.n_steps=$3" "${changes[@]/#/--set=}" "${flags[@]}"
}
rate=model.BB.optimizer.lr floor=model.BB.lr_scheduler.min_lr skew=data.dataset_config.time_skew
at64=(training.accumulate_grad_batches=1 data.dataset_config.{image_size=64,size_step=null})

# The basics are cheapest to learn at 64 px.
stage 1 small 11000 "${at64[@]}" data.train.batch_size=6 model.BB.optimizer.optimizer=Adam \
  model.BB.lr_scheduler.warmup_steps=200 $rate=1.5e-3 $floor=8e-4

# A network this narrow ties its norms to the size that it sees, so all later stages but two mix 128 and 256 px.
stage 2 both 12024 training.n_steps=42000 $rate=3e-3 $floor=3e-5
stage 3 more-shapes 6344 $skew=6 $rate=2e-3 $floor=2e-3

# So far only lightness and green against magenta travel far from a stroke. Scenes that differ in little but orange
# against blue teach the third axis, and scenes of all colours then restore the other two.
stage 4 warm-cool 549 "${at64[@]}" data.train.batch_size=8 $skew=12 $rate=3e-3 $floor=3e-3 model.EMA.use_ema=false
stage 5 tiny-shapes 1273 "${at64[@]}" data.train.batch_size=8 $skew=12 $rate=3e-3 $floor=3e-3 \
  model.EMA.{start_ema_step=0,ema_decay=0.95}

stage 6 both-shapes 11240 training.n_steps=16000 $skew=4 $rate=2e-3 $floor=3e-5 model.EMA.ema_decay=0.97
stage 7 both-few 9000 $skew=4 $rate=8e-4 $floor=2e-5 model.EMA.ema_decay=0.97

# Each step of sampling still adds errors of its own, the last steps most. These stages teach it to correct them.
mirror=data.dataset_config.time_mirror own=(training.rollout=4 model.EMA.{start_ema_step=0,ema_decay=0.98})
stage 8 both-few 6472 "${own[@]}" $mirror=0.25 $rate=1.8e-3 $floor=1.8e-3 model.EMA.ema_decay=0.97
stage 9 all 18400 training.n_steps=28000 "${own[@]}" $mirror=0.2 $rate=1.6e-3 $floor=2e-5

# The norms make a colour depend on its neighbours', most of all where strokes are few. Simple scenes lessen that.
stage 10 all-few 10736 training.n_steps=14000 "${own[@]}" $mirror=0.2 $rate=8e-4 $floor=2e-5
stage 11 all-apart 9000 "${own[@]}" $mirror=0.2 $rate=6e-4 $floor=1e-5
stage 12 pages-apart 3600 "${own[@]}" $mirror=0.2 $rate=4e-4 $floor=1e-5

"$detfill" convert "$work/stage12/model.safetensors" "$work/mini.safetensors" --dtype f16 --size 128 --force
