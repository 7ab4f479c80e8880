# shellcheck shell=bash
# Reads another Debian suite through apt, with a private state, so that the machine's apt
# configuration stays as it is. It trusts Debian's keys, and no mirror.

# private_apt NAME: sets `state` to a folder in the cache, and `options` to apt's options for it.
private_apt() {
    state=$CACHE/$1
    options=(-o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=/dev/null
        -o "Dir::State::Lists=$state/lists" -o Dir::State::status=/dev/null -o "Dir::Cache=$state"
        -o "APT::Sandbox::User=$(id -un)")
    mkdir -p "$state/lists/partial"
}

# update_lists SUITE COMPONENT: asks the mirrors from which this machine takes Debian.
update_lists() {
    local entry='[arch=amd64 signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]'
    # shellcheck disable=SC2016
    apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE)' 'Identifier: Packages' |
        sed -nE "s#^(.*) (bookworm|(old)*stable)(-security)?\$#$entry \1 $1\4 $2#p" |
        sort -u | sed 's/.*/deb &\ndeb-src &/' >"$state/sources.list"
    # A repository that is not Debian's fails here, and offers nothing.
    apt-get "${options[@]}" update >"$state/log" 2>&1 ||
        say "Some mirrors gave no list of $1's $2; see $state/log"
}
