"""Samples by name, printed as their median and range."""

import statistics
import sys


class Report:
    def __init__(self) -> None:
        self.samples: dict[str, list[float]] = {}

    def add(self, name: str, value: float) -> None:
        self.samples.setdefault(name, []).append(value)
        print(f"  {name}: {figure(value)}", file=sys.stderr, flush=True)

    def median(self, name: str) -> float:
        return statistics.median(self.samples[name])

    def add_ratio(self, name: str, numerator: str, denominator: str) -> None:
        self.add(name, self.median(numerator) / self.median(denominator))

    def print(self) -> None:
        width = max(map(len, self.samples))
        for name, values in self.samples.items():
            spread = f"  ({figure(min(values))} to {figure(max(values))}, {len(values)} runs)" if values[1:] else ""
            print(f"{name:{width}}  {figure(self.median(name)):>9}{spread}", flush=True)


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
