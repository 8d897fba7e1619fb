# shellcheck shell=bash
# Set-up steps that the scripts here source. Each does nothing if it has been done already.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
unset PYTHONPATH
PYTHON=${PYTHON:-python3}
LLVM=$PWD/.toolchains/llvm
CUDA=$PWD/.toolchains/cuda

say() { echo "== $*" >&2; }
die() {
  echo "error: $*" >&2
  exit 1
}
have() { command -v "$1" >/dev/null; }

# Fails, and leaves the verdict to the caller, where apt cannot be used without a password.
apt_install() {
  local root=()
  have apt-get || return 1
  if [[ $EUID != 0 ]]; then
    sudo -n true 2>/dev/null || return 1
    root=(sudo)
  fi
  say "Installing $*"
  "${root[@]}" apt-get update -qq &&
    "${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y "$@" >/dev/null
}

# conda_install NAME PACKAGE... fills .toolchains/NAME from conda-forge.
conda_install() {
  local prefix=$PWD/.toolchains/$1 client
  shift
  [[ $(cat "$prefix/.packages" 2>/dev/null) == "$*" ]] && return
  for client in micromamba mamba conda; do
    have $client || continue
    say "Installing $* into $prefix"
    rm -rf "$prefix"
    $client create -q -y -p "$prefix" --override-channels -c conda-forge "$@" || return 1
    echo "$*" >"$prefix/.packages"
    return
  done
  return 1
}

# It compiles HIP, and its old sysroot is what makes a release manylinux_2_28.
install_llvm() {
  conda_install llvm clangxx=20 lld=20 llvm-tools=20 sysroot_linux-64=2.28 || return 1
  export NORMFUSE_HIP_CLANG=${NORMFUSE_HIP_CLANG:-$LLVM/bin/clang++}
  PATH=$LLVM/bin:$PATH
}

# The last nvcc whose images load under 12.x drivers, and the first that knows every released GPU.
install_cuda() {
  conda_install "${CUDA##*/}" cuda-nvcc-impl=12.9 cuda-nvdisasm=12.9
}

make_venv() {
  [[ -x $1/bin/pip ]] && return
  "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    die "normfuse needs Python 3.10 or later; set PYTHON to one"
  "$PYTHON" -c 'import ensurepip' 2>/dev/null || apt_install python3-venv ||
    die "install Python's venv module (python3-venv on Debian)"
  say "Creating $1"
  "$PYTHON" -m venv "$1"
}

local_gpus() { "$PYTHON" tools/toolchains.py; }

install_torch() {
  local gpus offered
  python -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' && return
  gpus=$(local_gpus)
  if [[ $gpus == gfx* ]]; then
    die "install PyTorch's ROCm build into $PWD/.venv, and then run this again"
  elif [[ -n $gpus ]]; then
    offered='torch>=2.11'
  else
    # A CPU build is a twentieth of the size. Failing that, 2.11 has the simulator's Triton.
    offered=$(pip index versions torch 2>/dev/null | grep -oE '\b2\.(1[1-9]|[2-9][0-9])\.[0-9]+\+cpu' || true)
    offered=$(head -1 <<<"${offered:-2.11.*}")
    offered="torch==$offered"
  fi
  say "Installing $offered"
  pip install -q "$offered"
}

activate_venv() {
  have c++ || apt_install g++ || die "install a C++17 compiler (g++ on Debian)"
  make_venv .venv
  export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH
  install_torch
}

digest() { find "$@" -type f -not -name '*.pyc' -print0 | sort -z | xargs -0 cat | sha256sum; }

# install_normfuse EXTRAS ARCHS. It is editable, so only a change to the object needs a new build.
install_normfuse() {
  local extras=$1 archs=$2 sources stamp=.venv/normfuse.stamp old_extras='' old_archs='' old_sources=''
  sources=$(digest CMakeLists.txt pyproject.toml cmake csrc tools/*.py tools/emit \
    python/normfuse/{_version.py,kernels,spec})${NORMFUSE_NATIVE:-}${NORMFUSE_OBJECTS:-}
  [[ -f $stamp ]] && read -r old_extras old_archs old_sources <$stamp
  [[ $old_extras == *$extras* && $old_archs == *$archs* && $old_sources == "$sources" ]] && return
  say "Building normfuse for $archs; the first time, each architecture takes a few minutes"
  rm -f $stamp
  NORMFUSE_ARCHS=$archs pip install -q -e ".[$extras]" --config-settings=build-dir=build/editable
  echo "$extras $archs $sources" >$stamp
}

# vLLM and SGLang, less their compiled code, in a folder of their own: their pins are not ours.
install_engines() {
  local site=$PWD/.toolchains/engines wanted=tools/engines/requirements.txt
  cmp -s $wanted "$site/requirements.txt" && return
  say "Installing vLLM and SGLang into $site"
  rm -rf "$site"
  pip install -q --no-deps --only-binary :all: --no-compile --target "$site" -r $wanted || return 1
  find "$site"/{vllm,sglang} -name '*.so' -delete
  rm -f "$site/vllm/vllm-rs"
  cp $wanted "$site"
}

# An object with no machine code in it, which the tests then load in place of the installed one.
build_quick_object() {
  [[ -z $(local_gpus) ]] ||
    die "--quick needs the simulator's Triton, which would replace this GPU's; leave it out"
  [[ -f .venv/normfuse.stamp && $(<.venv/normfuse.stamp) == *simulator* ]] ||
    NORMFUSE_OBJECTS=OFF install_normfuse iris,test,simulator none
  [[ -f build/quick/build.ninja ]] ||
    cmake -S . -B build/quick -G Ninja -DCMAKE_BUILD_TYPE=None -DNORMFUSE_ARCHS=sm_90 \
      -DNORMFUSE_NAMES_ONLY=ON -DPython_EXECUTABLE="$(command -v python)" --log-level=WARNING
  cmake --build build/quick -- --quiet
  cmake --install build/quick --prefix build/quick/installed >/dev/null
  export NORMFUSE_LIBRARY=$PWD/build/quick/installed/lib/libnormfuse.so
}
