#!/usr/bin/env bash
# Usage: test-postgres-releases.sh [CARGO-OPTION...]
# Runs the audit log's tests on the oldest and the newest PostgreSQL that docs/audit.md names.
# Debian has only one release, so these come from conda-forge.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=scripts/conda.sh
. "$ROOT/scripts/conda.sh"

RELEASES=(14 18)

# A conda environment holds its own path, so it is installed where it will run and then cached.
install_release() {
    say "Installing PostgreSQL $release"
    rm -rf "$prefix"
    conda_install "$1" "$prefix" "postgresql=$release"
    mv "$prefix" "$1/files"
}

# Root's server runs as the user postgres, who cannot reach a cache in root's home.
place=/var/tmp/xoar-postgres-$(id -u)
mkdir -p "$place"
[[ -O $place && ! -L $place ]] || die "$place belongs to somebody else; remove it"
chmod 755 "$place"
umask 022

cd "$ROOT"
for release in "${RELEASES[@]}"; do
    prefix=$place/$release
    folder=$(cached "postgres-$release" "$(hash_inputs /dev/null <<<"$prefix")" install_release)
    (
        flock 9
        cp --archive --update --no-target-directory "$folder/files" "$prefix"
    ) 9>"$place/lock"
    say "The audit log on $("$prefix/bin/postgres" --version)"
    XOAR_POSTGRES=$prefix/bin cargo test --locked "$@" --test database -- --skip spool:: --skip shipper_that_is_cut_off
done
