# Draws tcp_bench.sh's report as an SVG chart of each server's throughput relative to the baseline.
BEGIN {
    left = 210; longest = 510; y = 44; largest = 1
    colour["penstock"] = "#1667b1"; colour["tgt"] = "#9aa3ad"
    title["penstock"] = "Penstock"; title["tgt"] = "tgt"
}
/^  [^ ]/ {
    charted = sub(/, (IOPS|MiB\/s)$/, "")
    if (charted) {
        y += 10
        body = body sprintf("<text x='%d' y='%d' text-anchor='end'>%s</text>\n", left - 10, y + 19,
                            substr($0, 3))
    }
}
/^    / && charted && $1 in colour {
    bars++
    server[bars] = $1; ratio[bars] = $3; top[bars] = y
    if ($3 > largest)
        largest = $3
    y += 16
}
END {
    scale = longest / largest
    for (bar = 1; bar <= bars; bar++) {
        width = ratio[bar] * scale
        body = body sprintf("<rect x='%d' y='%d' width='%.0f' height='14' fill='%s'/>\n", left,
                            top[bar], width, colour[server[bar]])
        # A label that would cross the baseline starts after it.
        if (width < scale && width > scale - 80)
            width = scale
        body = body sprintf("<text x='%.0f' y='%d' font-size='11'>%s %s</text>\n", left + width + 5,
                            top[bar] + 11, title[server[bar]], ratio[bar])
    }
    printf "<svg xmlns='http://www.w3.org/2000/svg' width='820' height='%d'", y + 16
    print " font-family='sans-serif' font-size='13'>"
    print "<rect width='100%' height='100%' fill='white'/>"
    print "<text x='12' y='22' font-weight='bold'>iSCSI over loopback TCP on one core," \
          " relative to a server that only copies</text>"
    printf "%s<path d='M%d 48V%d' stroke='black' stroke-dasharray='3'/>\n", body, left + scale, y + 6
    printf "<text x='%d' y='43' text-anchor='middle' font-size='11'>baseline</text>\n", left + scale
    print "</svg>"
}
