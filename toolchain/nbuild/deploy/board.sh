# The functions that nbuild calls on a board. The script is sent at each login, and needs only sh
# and BusyBox. Yocto's default BusyBox has no `head -c`, `dd iflag=`, `command` or long options.

export LC_ALL=C
unset CDPATH BLOCK_SIZE LS_BLOCK_SIZE
# Deleted when the shell exits, for any reason.
temp_directory=
trap '[ -z "$temp_directory" ] || rm -rf "$temp_directory"' EXIT
trap 'exit 1' HUP PIPE TERM

# send_status STATUS: terminates a reply.
send_status() {
    printf '\n%s %s\n' "$marker" "$1"
}

# copy_input FILE BYTES: copies exactly BYTES of the standard input. dd counts a short read from a
# pipe as a block, so it is repeated until FILE is complete.
copy_input() {
    true >"$1" || return
    remaining=$2
    while [ "$remaining" -gt 0 ]; do
        block_size=$((remaining < 65536 ? remaining : 65536))
        dd_log=$(dd bs="$block_size" count="$((remaining / block_size))" 2>&1 >>"$1") ||
            { echo "$dd_log" && return 1; }
        file_size=$(get_file_size "$1")
        [ "$(($2 - file_size))" -lt "$remaining" ] || return 1 # end of input
        remaining=$(($2 - file_size))
    done
}

get_file_size() {
    set -- $(ls -ln "$1")
    echo "$5"
}

# receive_file FILE BYTES: exits on failure, so that unread data is never run as commands.
receive_file() {
    send_status 0
    copy_input "$1" "$2" && return
    send_status 1
    cat >/dev/null
    exit 1
}

# run_program PROGRAM ARGUMENT...
run_program() {
    { [ -x "$1" ] || chmod +x "$1"; } && "$@" </dev/null
}

# serve_requests PROGRAM ARGUMENT...: reads the file `requests`, and writes the file `replies`.
serve_requests() {
    { [ -x "$1" ] || chmod +x "$1"; } && "$@" --pipe <requests >replies
}

# print_free_space DIRECTORY: DIRECTORY need not exist yet.
print_free_space() {
    ancestor=$1
    while [ ! -e "$ancestor" ]; do ancestor=${ancestor%/*} && ancestor=${ancestor:-/}; done
    if [ ! -d "$ancestor" ] || [ ! -w "$ancestor" ]; then
        echo "$ancestor is not a writable directory. Choose another path, such as /~/net"
        return 1
    fi
    df -Pk "$ancestor" || true
}

# enter_temp_directory PARENT
enter_temp_directory() {
    parent=${1:-${TMPDIR:-/tmp}}
    mkdir -p "$parent" && cd "$parent" &&
        name=$(mktemp -d nbuild.XXXXXX) && temp_directory=$PWD/$name && cd "$name"
}

# The remaining functions manage the versions in a flashed directory. Boards store this layout, so
# it must stay readable:
#
#     current -> .nbuild/VERSION
#     .nbuild/VERSION/bin/NAME
#     .nbuild/VERSION/SHA256SUMS
#     .nbuild/VERSION/before     the name of the version that this one replaced
#     .nbuild/VERSION/current    the staged symlink, which will replace the top-level one
#
# Activating a version is one atomic rename of its staged symlink. Pruning removes every staged
# symlink before it deletes any version. So if two sessions flash one directory, one may fail, but
# `current` never dangles. A lock would also ensure that, but a session that lost its network
# connection would hold it for hours.

# load_versions DIRECTORY: sets $root, $current_version and $previous_version. The last two may be
# empty.
load_versions() {
    case $1 in /*) root=$1 ;; *) root=$PWD/$1 ;; esac
    current_version= previous_version=
    [ -e "$root/current" ] || [ -L "$root/current" ] || return 0
    link_target=$(readlink "$root/current")
    case $link_target in
    .nbuild/?*) current_version=${link_target#.nbuild/} ;;
    *) echo "$1/current was not created by nbuild. Move it, or choose another path" && return 1 ;;
    esac
    previous_version=$(cat "$root/.nbuild/$current_version/before" 2>/dev/null)
    [ -n "$previous_version" ] && [ -d "$root/.nbuild/$previous_version" ] || previous_version=
}

# list_versions DIRECTORY: prints "VERSION CHECKSUM PROGRAM" for the current and previous versions.
list_versions() {
    load_versions "$1" || return
    for version in $current_version $previous_version; do
        echo "$version $(cat "$root/.nbuild/$version/SHA256SUMS" 2>/dev/null)"
    done
}

# remove_version DIRECTORY: deletes nbuild's files in it, and moves any others to a backup.
remove_version() {
    if [ -f "$1/SHA256SUMS" ] && read -r checksum program <"$1/SHA256SUMS"; then
        rm -f "$1/$program" || return
    fi
    rm -f "$1/before" "$1/SHA256SUMS" || return
    rmdir "$1/bin" 2>/dev/null
    rmdir "$1" 2>/dev/null || [ ! -d "$1" ] || {
        mkdir -p "$root/nbuild-backup" && mv "$1" "$root/nbuild-backup/" &&
            echo "Files added to an old version are now in $root/nbuild-backup/${1##*/}."
    }
}

# prune_versions: removes all but the current and previous versions.
prune_versions() {
    set -- "$root"/.nbuild/*
    for path; do rm -f "$path/current" || return; done
    load_versions "$root" || return
    for path; do
        case ${path##*/} in
        "$current_version" | "$previous_version") ;;
        *) remove_version "$path" ;;
        esac
    done
}

# verify_checksum VERSION
verify_checksum() (
    cd "$root/.nbuild/$1" && sha256sum -c SHA256SUMS
)

# run_version VERSION PROGRAM ARGUMENT...
run_version() (
    cd "$root/.nbuild/$1" && shift && run_program "$@"
)

# stage_version VERSION: enters its directory and creates its staged symlink.
stage_version() {
    cd "$root/.nbuild/$1" && rm -f current && ln -s ".nbuild/$1" current
}

# create_version VERSION CHECKSUM_LINE: the version is deleted at exit, unless it is activated.
create_version() {
    temp_directory=$root/.nbuild/$1
    mkdir -p "$temp_directory/bin" && stage_version "$1" &&
        echo "$2" >SHA256SUMS && echo "$current_version" >before
}

# activate_version: makes the staged version current. The first sync ensures that its files reach
# the disk before the symlink does. mv's destination is the directory, since mv would follow the
# old symlink, and older versions of BusyBox lack -T.
activate_version() {
    sync
    created_directory=$temp_directory temp_directory=
    if ! mv -f current "$root/"; then
        temp_directory=$created_directory
        [ -L current ] || echo "a concurrent flash to this directory has superseded this one"
        return 1
    fi
    sync
    cd "$root" && prune_versions
    return 0
}
