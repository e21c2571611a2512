"""Prints the tables of docs/performance.md, and exits with 1 if a target is missed."""

import argparse
import compileall
import tempfile
from pathlib import Path
from statistics import median

import runnerd
from benchmarks import catalogue, chart, contenders, measures, network
from benchmarks.contenders import BUNDLED, HERE, run
from runnerd import testing


class Targets:
    def __init__(self) -> None:
        self.missed = False
        print("\n| | Measured | Target |\n|---|---|---|")

    def row(self, what: str, measured: str, target: str, met: bool) -> None:
        self.missed |= not met
        print(f"| {what} | {measured} | {target}{'' if met else ' MISSED'} |", flush=True)


def latency_table(times: dict[str, list[float]]) -> None:
    print("| | Median, ms | p99, ms | Runs |\n|---|---|---|---|")
    for name, found in times.items():
        print(f"| {name} | {median(found):.1f} | {measures.p99(found):.1f} | {len(found)} |")


def speed(targets: Targets, daemon: testing.Daemon, scratch: Path, times: dict[str, list[float]]) -> None:
    plain, warm = median(times["plain child"]), times["runnerd, warm"]
    gain = plain / median(warm)
    targets.row("median latency, against the plain child's", f"{gain:.1f}x lower", "8x", gain >= 8)
    gain = plain / measures.p99(warm)
    targets.row("p99, against the plain child's median", f"{gain:.1f}x lower", "1x", gain > 1)
    ours, theirs = measures.runs_per_second(daemon.socket, scratch)
    measured = f"{ours / theirs:.1f}x higher ({ours:.0f} against {theirs:.0f})"
    targets.row("runs a second, 4 clients for 10 s", measured, "5x", ours >= 5 * theirs)
    for name, most in (("runnerd, fresh", 1.4), ("`runnerd run`", 1.5)):
        cost = median(times[name]) / plain
        targets.row(f"{name}, against the plain child", f"{cost:.2f}x", f"at most {most}x", cost <= most)


def scaling(targets: Targets, daemon: testing.Daemon, empty: float) -> None:
    def prints(mib: int) -> float:
        options = {"script": "flood.sh", "args": [f"{mib}M"], "profile": "flood"}
        return measures.growth_mb(daemon, lambda: run(daemon.client, "flood", **options))

    little, much = prints(10), prints(100)
    measured = f"{little:.0f} MB and {much:.0f} MB"
    targets.row("the daemon's growth for 10 and 100 MiB of output", measured, "level", much < little + 10)
    small, large = measures.flood(daemon)
    measured = f"{large / small:.1f}x ({large:.0f} ms against {small:.0f})"
    targets.row("10 MiB in and 100 MiB out, against a tenth", measured, "at most 12x", large <= 12 * small)
    crowded, others = measures.crowded_workspace(daemon)
    more = crowded - empty
    targets.row("a workspace of 10,000 files", f"{more:.0f} ms more", "at most 100 ms", more <= 100)
    targets.row("other runs meanwhile", f"{others:.1f} ms", "they don't wait for it", others - empty < more / 4)


def traffic(targets: Targets, daemon: testing.Daemon) -> None:
    with network.endpoint() as port:
        through, direct = network.first_byte_ms(daemon, port)
        little, much = (network.download_growth_mb(daemon, port, mib) for mib in (10, 100))
    added = through - direct
    targets.row("the gateway, to the first byte", f"{added:.1f} ms more", "at most 3 ms", added <= 3)
    measured = f"{little:.0f} MB and {much:.0f} MB"
    targets.row("the daemon's growth for downloads of 10 and 100 MiB", measured, "level", much < little + 10)


def many_skills(targets: Targets, scratch: Path) -> None:
    found = catalogue.medians(scratch)
    cost = found["many"] / found["few"]
    targets.row("a run among 10,000 skills, against 10", f"{cost:.2f}x", "level", cost < 1.15)
    measured = f"{found['listing']:.0f} ms; with a query, {found['search']:.0f} ms"
    targets.row("listing 10,000 skills again", measured, "under 100 ms", max(found["listing"], found["search"]) < 100)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--chart", metavar="FILE", type=Path, help="also draw the latencies, as SVG")
    options = parser.parse_args()
    compileall.compile_dir(Path(runnerd.__file__).parent, quiet=1)  # as an install does

    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        with testing.daemon([HERE / "skills", BUNDLED], profiles=HERE / "profiles", attachments=[scratch]) as daemon:
            pss = measures.idle_pss_mb(daemon)
            echo = measures.latencies(contenders.for_echo(daemon, scratch))
            latency_table(echo | measures.latencies(contenders.for_realistic_skills(daemon, scratch), rounds=4))
            if options.chart:
                options.chart.write_text(chart.svg({name: median(found) for name, found in echo.items()}))
            targets = Targets()
            speed(targets, daemon, scratch, echo)
            targets.row("idle daemon with one template, PSS", f"{pss:.0f} MB", "at most 80 MB", pss <= 80)
            traffic(targets, daemon)
            scaling(targets, daemon, median(echo["runnerd, warm"]))
        many_skills(targets, scratch)
    return int(targets.missed)


raise SystemExit(main())
