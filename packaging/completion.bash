# shellcheck shell=bash
# Bash completion for penstock. Commands and options come from the program's own help.

_penstock_words() { # PROGRAM CURRENT PREVIOUS
    local command=${COMP_WORDS[1]}
    if ((COMP_CWORD == 1)); then
        "$1" --help | awk '/^  [a-z]/ { print $1 } END { print "--help --version" }'
    elif [[ $2 == -* ]]; then
        { "$1" "$command" --help && echo --help; } | grep -oE -- '--[a-z][a-z-]*' | sort -u
    else
        case "$command $3" in
        "import import" | "import --strict") echo targetcli tgt nvmet exports ;;
        *" --rdma") echo auto verbs builtin ;;
        *" --rdma-profile") echo cxgb4 mlx4 mlx5 x722 tiny ;;
        *" --mpa-crc") echo on off ;;
        *" --rw") echo read write rw randread randwrite randrw ;;
        esac
    fi
}

_penstock() {
    mapfile -t COMPREPLY < <(compgen -W "$(_penstock_words "$@" 2>/dev/null)" -- "$2")
}

complete -o default -F _penstock penstock
