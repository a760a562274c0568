#!/usr/bin/env bash
# Puts uv at .tools/uv: the one on PATH if it is new enough, else a private copy.
set -euo pipefail
cd "$(dirname "$0")/.."

version=0.13.15

is_usable() {
  local found
  found=$("$1" --version 2>/dev/null | cut -d' ' -f2) || return 1
  [ "$(printf '%s\n' "$version" "$found" | sort -V | head -n 1)" = "$version" ]
}

mkdir -p .tools
if is_usable .tools/uv; then
  exit 0
fi
if installed=$(command -v uv) && is_usable "$installed"; then
  ln -sf "$installed" .tools/uv
  exit 0
fi

echo "Installing uv $version into .tools/"
rm -rf .tools/uv .tools/uv-package
if python3 -m pip --version >/dev/null 2>&1; then
  python3 -m pip install --quiet --quiet --target .tools/uv-package "uv==$version"
  ln -s uv-package/bin/uv .tools/uv
else
  curl --fail --silent --show-error --location "https://astral.sh/uv/$version/install.sh" |
    UV_UNMANAGED_INSTALL="$PWD/.tools" sh
fi
