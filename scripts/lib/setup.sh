# shellcheck shell=bash
# Shared by the scripts: moves to the repository's root, and installs what is missing.

cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit

cores=$(getconf _NPROCESSORS_ONLN)
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$cores}
export CTEST_PARALLEL_LEVEL=${CTEST_PARALLEL_LEVEL:-$cores}

if command -v ccache > /dev/null; then
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
fi

# install_packages PACKAGE...: installs the Debian packages that are missing, saying so first. Where it
# cannot, it says what is missing and goes on, and CMake downloads the libraries.
install_packages() {
  command -v apt-get > /dev/null || return 0
  local package missing=() as_root=()
  for package in "$@"; do
    dpkg-query -W -f='${Status}' "$package" 2> /dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing with apt-get: ${missing[*]}"
  "${as_root[@]}" apt-get update -qq || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" > /dev/null ||
    echo "Could not install ${missing[*]}; going on without." >&2
}

# install_toolchain [PACKAGE...]: a compiler, CMake and make, and the packages.
install_toolchain() {
  local packages=("$@")
  command -v "${CXX:-c++}" > /dev/null || packages+=(g++)
  command -v cmake > /dev/null || packages+=(cmake)
  command -v make > /dev/null || packages+=(make)
  install_packages "${packages[@]}"
  if ! command -v cmake > /dev/null; then
    echo "keel needs CMake 3.25 or later and a C++20 compiler; install them and try again." >&2
    exit 1
  fi
}

# What the release preset needs.
install_for_release() {
  install_toolchain catch2 libbenchmark-dev nlohmann-json3-dev libopenmpi-dev openmpi-bin \
    libcli11-dev libopenblas-dev libxxhash-dev python3 procps
}

install_for_lint() {
  install_packages clang-format-19 clang-tidy-19 libomp-19-dev shellcheck python3-venv doxygen
}

find_nvcc() { PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v nvcc; }

nvdisasm=build/nvdisasm/nvidia/cu13/bin/nvdisasm
install_nvdisasm() {
  [[ -e $nvdisasm ]] || python3 -m pip install --quiet --target build/nvdisasm 'nvidia-cuda-nvdisasm==13.*'
}

# install_peers PACKAGE...: installs Python packages in $peers, where they are kept out of CI's way.
peers=${KEEL_PEERS:-build/peers}
install_peers() {
  [[ -x $peers/bin/python ]] || { install_packages python3-venv && python3 -m venv "$peers"; }
  [[ $("$peers/bin/pip" show --quiet "$@" 2>&1) == *'not found'* ]] || return 0
  echo "Installing into $peers: $*"
  "$peers/bin/pip" install --quiet --no-compile "$@"
}

# install_keel_torch: builds the Python package into $peers, with what its tests need.
install_keel_torch() {
  install_toolchain nlohmann-json3-dev libcli11-dev
  install_peers torch transformers accelerate peft matplotlib pytest scikit-build-core nanobind torchao
  # Without isolation the build is incremental.
  CMAKE_ARGS=${KEEL_CMAKE_ARGS:-} "$peers/bin/pip" install --quiet --no-build-isolation --no-deps .
}

# Configures the libtorch preset against $KEEL_LIBTORCH, which it installs if that is not set.
configure_with_libtorch() {
  local prefix=${KEEL_LIBTORCH:-$PWD/build/conda-libtorch} options
  if [[ -z ${KEEL_LIBTORCH:-} && ! -d $prefix/share/cmake/Torch ]]; then
    if ! command -v micromamba > /dev/null; then
      echo "Set KEEL_LIBTORCH to the folder that holds LibTorch's share/cmake, or install micromamba." >&2
      exit 1
    fi
    echo "Installing LibTorch from conda-forge into $prefix"
    micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge 'libtorch=2.13=cpu_generic*'
  fi
  read -ra options <<< "${KEEL_CMAKE_ARGS:-}"
  # conda-forge's build needs the newer libstdc++ that lies beside it.
  cmake --preset libtorch -DCMAKE_PREFIX_PATH="$prefix" \
    -DCMAKE_EXE_LINKER_FLAGS="-L$prefix/lib -Wl,-rpath,$prefix/lib" "${options[@]}"
}
