"""Measures DDL on new clusters of separate processes, on loopback, with fsync on. Use an idle Linux machine."""

import argparse
import signal
import sys

import fleets
import growth
import speed
from report import Report

MEASURES = {
    measure.__name__: measure
    for measure in (speed.rate, speed.shards, speed.wide, speed.schema)
    + (growth.tables, growth.churn, growth.nodes, growth.queue)
    + (fleets.history, fleets.readers, fleets.tenants)
}
SETTINGS = """
METASRV_BIN  the binary, by default target/release/metasrv: cargo build --release --features etcd
TMPDIR       where the data goes, by default /var/tmp"""


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    listing = "\n".join(f"  {name:7} {measure.__doc__}" for name, measure in MEASURES.items())
    parser = argparse.ArgumentParser(
        "scripts/bench-ddl",
        description=__doc__,
        epilog=f"measures:\n{listing}\n{SETTINGS}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help="by default, all")
    parser.add_argument("--runs", type=positive, default=3, help="of each measure (3)")
    parser.add_argument("--seconds", type=positive, default=10, help="of each run that is timed (10)")
    parser.add_argument("--tables", type=positive, default=100_000, help="of the large cluster in `tables` (100000)")
    parser.add_argument(
        "--store", action="append", choices=["sqlite", "etcd", "postgres"], help="by default, the first two"
    )
    parser.add_argument(
        "--beside",
        action="append",
        default=[],
        metavar="COMMAND",
        help="a peer: it takes --clients N --seconds S, and its last line is JSON with per_second and p50_ms",
    )
    options = parser.parse_args()
    options.stores = options.store or ["sqlite", "etcd"]
    if unknown := set(options.measures) - set(MEASURES):
        parser.error(f"no measure is called {unknown.pop()}. Choose from: {', '.join(MEASURES)}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("bench-ddl: terminated"))
    for name in options.measures or MEASURES:
        report = Report()
        try:
            MEASURES[name](options, report)
        except RuntimeError as error:
            sys.exit(f"bench-ddl: {name}: {error}")
        print(f"\n{MEASURES[name].__doc__}")
        report.print()


if __name__ == "__main__":
    main()
