"""Finds workers that differ from the others, or fall short of their data sheet."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median_high

from rayapp.diagnostics.reports import WorkerReport

# Healthy cards reach 50 to 80% of their data sheets, as their power allows.
_MIN_SHARE_OF_PEAK = 0.4
# Shares of the median. Cards of one type differ by a few percent, and shared CPUs and networks by much more.
_MIN_GPU_SHARE, _MIN_SHARE = 0.85, 0.5
# InfiniBand and EFA give ten times this, and TCP less.
_FAST_NETWORK_RATE = 5e9


def flag(reports: Sequence[WorkerReport]) -> None:
    """Adds to each report's problems and warnings."""
    for report in reports:
        report.problems += _slowness(report, reports)
        for name, version in report.versions.items():
            usual = Counter(one.versions.get(name, version) for one in reports).most_common(1)[0][0]
            if version != usual:
                found = report.warnings if name == "driver" else report.problems
                found.append(f"It has {name} {version}, and others have {usual}.")
    first = reports[0]
    gpus_on_several_nodes = first.device != "cpu" and first.link_all_reduce_rate
    if gpus_on_several_nodes and (first.all_reduce_rate or 0) < _FAST_NETWORK_RATE:
        first.warnings.append(
            "All-reduce between the nodes is as slow as over TCP. If they have InfiniBand or EFA, NCCL_DEBUG=INFO "
            "shows why it is not used. Otherwise prefer cluster.parallelism=hybrid to fsdp."
        )


def _slowness(report: WorkerReport, reports: Sequence[WorkerReport]) -> Iterator[str]:
    if report.flops:
        usual = median_high(one.flops for one in reports if one.flops and one.hardware == report.hardware)
        rate = f"It is slow: a matrix product ran at {report.flops / 1e12:,.3g} TFLOP/s"
        if report.flops < _MIN_SHARE_OF_PEAK * (report.peak_flops or 0):
            yield f"{rate}, {report.flops / (report.peak_flops or 1):.0%} of the data sheet's."
        elif report.flops < (_MIN_SHARE if report.device == "cpu" else _MIN_GPU_SHARE) * usual:
            yield f"{rate}, and on others at {usual / 1e12:,.3g}."
    for field, where in (("node_all_reduce_rate", "within it"), ("link_all_reduce_rate", "with other nodes")):
        if own := getattr(report, field):
            usual = median_high(filter(None, (getattr(one, field) for one in reports)))
            if own < _MIN_SHARE * usual:
                yield f"Its node is slow: all-reduce {where} ran at {own / 1e9:,.3g} GB/s, and elsewhere at {usual / 1e9:,.3g}."
