"""Every forward kernel that has a peer or a floor to meet: one run, one table and one chart.

The peers need mamba-ssm and fla-core, and the chart needs matplotlib.
"""

from pathlib import Path

from benchmarks import gpu_attention, gpu_conv_norm, gpu_depthwise, gpu_scans
from benchmarks.gpu_timing import command_line, run_parts

PARTS = [
    gpu_scans.ssd_scan,
    gpu_scans.ssd_packed,
    gpu_scans.mamba3_scan,
    gpu_scans.delta_rule,
    gpu_scans.selective_scan,
    gpu_scans.directional_scan,
    gpu_conv_norm.causal_conv1d,
    gpu_conv_norm.rms_norm,
    gpu_attention.attention,
    gpu_attention.paged_decoding,
    gpu_attention.paged_mix,
    gpu_depthwise.channels_last,
]
COLUMNS = ["Call", "Kernel", "Ours", "Floor", "Peers", "Gain", "Error", "Peer's error"]


def microseconds(seconds):
    return f"{1e6 * seconds:.{int(seconds < 1e-4)}f}"


def row(result):
    times = result.peer_seconds
    return [
        result.title,
        f"`{result.kernel}`",
        microseconds(result.seconds),
        f"{microseconds(result.floor)} ({result.floor / result.seconds:.0%})",
        ", ".join(f"{name} {microseconds(time)}" for name, time in times.items()),
        f"{result.gain:.2f}x" if times else "",
        f"{result.error:.1e}",
        f"{result.peer_errors[min(times, key=times.get)]:.1e}" if times else "",
    ]


def table(results):
    lines = [COLUMNS, ["---"] * len(COLUMNS), *map(row, results)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def draw(results, hardware, path):
    """A bar for each call that has a peer: its gain over the fastest."""
    import matplotlib
    from matplotlib.figure import Figure

    raced = [result for result in reversed(results) if result.peer_seconds]
    figure = Figure(figsize=(9, 1 + 0.25 * len(raced)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [result.title for result in raced],
        [result.gain - 1 for result in raced],
        left=1,
        color=["tab:blue" if result.gain >= 1 else "tab:orange" for result in raced],
    )
    axes.bar_label(bars, [f"{result.gain:.2f}x" for result in raced], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.25, 64), xlabel="the fastest peer's time over ours")
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8, 16, 32], [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.tick_params(labelsize=8)
    axes.set_title(hardware.partition(":")[0], fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ssmrt"}):
        figure.savefig(path, metadata={"Date": None})


def main():
    parser = command_line(__doc__, PARTS)
    parser.add_argument("--chart", type=Path, help="draw the gains into this SVG file")
    options = parser.parse_args()
    card = run_parts(PARTS, options)
    print(f"\n{table(card.results)}", flush=True)
    if options.chart:
        draw(card.results, str(card), options.chart)


if __name__ == "__main__":
    main()
