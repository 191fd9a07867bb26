#!/usr/bin/env bash
# Work per I/O, counted rather than timed, which is what carries over to other machines.
# Each figure is the difference between a long run and a short one, so start-up drops out.
. "$(dirname "$0")/lib.sh"

NAME=iqn.2026-12.test:penstock

# Reads the logs of a short and a long run, and prints the growth of each named total per command.
per_command() { # SHORT_LOG LONG_LOG TOTAL...
    awk -v names="${*:3}" '
        FNR == 1 { sign = FILENAME == ARGV[1] ? -1 : 1 }
        { for (i = 1; i <= NF; i++) if (split($i, pair, "=") == 2) total[pair[1]] += sign * pair[2] }
        END {
            count = split(names, name, " ")
            for (i = 1; i <= count; i++) printf " %13.3f", total[name[i]] / total["commands"]
            print ""
        }' "$1" "$2"
}

count_on_strict_device() { # SCHEME PATTERN SIZE DEPTH
    local seconds
    for seconds in 1 3; do
        SERVER_WRAPPER="$SERVER_WRAPPER env LD_PRELOAD=$BUILD/bench/libcall_counter.so" \
            start_server "run$seconds" ram:256M --threads 1 --port "$(free_port)" \
            --srp-port "$(free_port)" --rdma builtin --rdma-profile mlx5 --mpa-crc off
        on_client_core "$PENSTOCK" bench "$(server_url "run$seconds" "$1")" --mpa-crc off --rw "$2" \
            --bs "$3" --depth "$4" --seconds $seconds &>/dev/null
        stop_server "run$seconds"
    done
    printf '  %-24s' "$*"
    per_command "$SCRATCH"/run{1,3}.log doorbells signalled registrations allocations copied_bytes \
        system_calls
}

# Valgrind's "bus events" are the instructions that lock a cache line: every mutex and atomic.
# The C library's system call wrappers are left out: they lock only their own thread's state.
count_instructions() { # SHARDS read|write
    local seconds port host
    for seconds in 1 3; do
        port=$(free_port)
        SERVER_WRAPPER="valgrind -q --tool=callgrind --fair-sched=yes --collect-bus=yes \
            $(echo --toggle-collect={epoll_wait,recv,recvmsg,sendmsg,__libc_sendmsg}) \
            --collect-atstart=yes --callgrind-out-file=$SCRATCH/profile" \
            start_server "run$seconds" ram:256M --threads "$1" --port "$port" --name $NAME
        for ((host = 0; host < $1; host++)); do
            "$YARDSTICK" load "$port" $NAME 0 "$2" 4096 32 $seconds >/dev/null &
        done
        wait
        stop_server "run$seconds"
        awk '$1 == "totals:" { print "instructions=" $2, "locked=" $3 }' "$SCRATCH/profile" \
            >>"$SCRATCH/run$seconds.log"
    done
    printf '  %-24s' "$2, $1 on $1"
    per_command "$SCRATCH"/run{1,3}.log instructions locked
}

echo "Per command, on the strict mlx5 device over the built-in iWARP without checksums"
printf '  %-24s' "load, size, depth"
printf ' %13s' doorbells signalled registrations allocations "bytes copied" "system calls"
echo
for scheme in iser srp; do
    count_on_strict_device $scheme randread 4k 32
    count_on_strict_device $scheme randwrite 4k 32
    count_on_strict_device $scheme read 1m 8
    count_on_strict_device $scheme write 1m 8
done

echo "Per 4 KiB command at depth 32 over TCP to one RAM disk, in user space"
printf '  %-24s %13s %13s\n' "connections on shards" instructions locked
for mode in read write; do
    count_instructions 1 $mode
    count_instructions 2 $mode
done
