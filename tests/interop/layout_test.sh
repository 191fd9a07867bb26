#!/usr/bin/env bash
# The source's files do not call each other in circles, and no two of its types have one name.
. "$(dirname "$0")/lib.sh"

# It goes by the sources, because a build directory keeps the objects of files that have gone.
list_objects() {
    local source object
    (cd "$ROOT" && find src -name '*.c') | while read -r source; do
        for object in "$BUILD"/{libcore.a.p,penstock.p}/"${source//\//_}.o"; do
            [[ ! -f $object ]] || echo "$object"
        done
    done
}

# Prints "CALLER CALLEE" for each pair of object files. An upward call must be a callback.
list_calls() {
    list_objects | xargs -d '\n' nm --print-file-name --extern-only | awk '
        { file = $0; sub(/:.*/, "", file); sub(/.*\//, "", file) }
        $(NF - 1) == "U" { uses[file, $NF] = 1; next }
        { home[$NF] = file }
        END {
            for (use in uses) {
                split(use, parts, SUBSEP)
                if (parts[2] in home) print parts[1], home[parts[2]]
            }
        }'
}

no_files_call_each_other_in_a_circle() {
    list_calls >"$SCRATCH/calls"
    expect_match "$(<"$SCRATCH/calls")" 'src_scsi_target_front_end.c.o src_block_task_lifecycle.c.o'
    tsort "$SCRATCH/calls" >/dev/null
}

no_type_is_defined_twice() {
    grep -rhoE '^(struct|enum|union) \w+ \{' "$ROOT/src" | sort >"$SCRATCH/types"
    expect_match "$(<"$SCRATCH/types")" 'struct block_disk'
    expect_equal "$(uniq --repeated "$SCRATCH/types")" ''
}

check "no files call each other in a circle" no_files_call_each_other_in_a_circle
check "no type is defined twice" no_type_is_defined_twice
finish
