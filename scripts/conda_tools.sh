#!/bin/sh
# Installs the named packages of conda-forge in .tools/conda, and writes .tools/env.sh.
set -eu
prefix=$PWD/.tools/conda

missing=
for package in "$@"; do
    ls "$prefix/conda-meta/$package"-[0-9]*.json >/dev/null 2>&1 || missing="$missing $package"
done
if [ -n "$missing" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "make tools needs micromamba (https://mamba.readthedocs.io) for:$missing" >&2
        exit 1
    fi
    if [ -d "$prefix/conda-meta" ]; then verb=install; else verb=create; fi
    micromamba "$verb" --quiet --yes --prefix "$prefix" --override-channels -c conda-forge $missing
fi

# HIP's runtime brings another LLVM than lavapipe's, and a process that has loaded it crashes in
# lavapipe. Listing the devices would load it, so it is put where only its own tests look.
if [ -e "$prefix/lib/libamdhip64.so" ]; then
    mkdir -p "$prefix/lib/hip"
    ln -sf "../$(readlink "$prefix/lib/libamdhip64.so")" "$prefix/lib/hip/libamdhip64.so"
    rm "$prefix/lib/libamdhip64.so"
fi

{
    echo "# Written by make tools. Source it to use the drivers and tools in .tools/conda."
    printf "tools='%s'\n" "$(printf %s "$prefix" | sed "s/'/'\\\\''/g")"
    cat <<'END'
export PATH="$tools/bin:$PATH"
export LD_LIBRARY_PATH="$tools/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
export VK_DRIVER_FILES="$(ls "$tools"/share/vulkan/icd.d/lvp_icd.*.json)"
export VK_ADD_LAYER_PATH="$tools/share/vulkan/explicit_layer.d"
export NODE_PATH="$tools/../dawn/node_modules"
unset tools
END
} >.tools/env.sh
