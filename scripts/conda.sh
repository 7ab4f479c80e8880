# shellcheck shell=bash
# Installs programs from conda-forge on a machine that has no conda. The client is the conda
# project's library Rattler, which pip puts into the cache.

RATTLER='py-rattler==0.30.0 --hash=sha256:01f325df4a174af9f7ebdc286f2c8dcda71f9719d2c3a96c8d6768aa76714a6d'

install_rattler() {
    logged "$1/log" /usr/bin/python3 -m pip install --only-binary :all: --require-hashes \
        --target "$1/library" --requirement <(echo "$RATTLER")
}

# conda_install FOLDER PREFIX PACKAGE...: FOLDER gets the log, and holds the downloads for a while.
conda_install() {
    local client
    client=$(cached rattler "$(hash_inputs /dev/null <<<"$RATTLER")" install_rattler)
    PYTHONPATH=$client/library logged "$1/log" /usr/bin/python3 "$ROOT/scripts/conda-install.py" "$1/downloads" "${@:2}"
    rm -rf "$1/downloads"
}
