# shellcheck shell=bash
# NVMe controllers that do only what a test tells them: see held_controller.c. Needs lib.sh.

start_controller() { # NAME PORT SUBSYSTEM [HOST]
    rm -f "$SCRATCH/$1.fifo" && mkfifo "$SCRATCH/$1.fifo"
    start_process "$1" "$BUILD/tests/interop/held_controller" "$2" "$3" \
        "nqn.2026-12.test:${4:-host}" "$SCRATCH/$1.fifo"
    wait_until 30 grep -q connected "$SCRATCH/$1.out"
}

# Sends a command, and does not wait for its answer.
tell() { # NAME COMMAND
    wc -l <"$SCRATCH/$1.out" >"$SCRATCH/$1.answered"
    echo "$2" 1<>"$SCRATCH/$1.fifo"
}

has_answered() { # NAME
    (($(wc -l <"$SCRATCH/$1.out") > $(<"$SCRATCH/$1.answered")))
}

last_answer() { # NAME
    wait_until 60 has_answered "$1" && tail -n 1 "$SCRATCH/$1.out"
}

ask() { # NAME COMMAND
    tell "$1" "$2" && last_answer "$1"
}

answers() { # NAME COMMAND ANSWER
    [[ $(ask "$1" "$2") == "$3" ]]
}
