"""Format the output of `harness devices`."""

from rich.console import Console

from harness.report.blocks import Block, Heading, Items, Table, print_blocks
from harness.report.wording import system
from harness.results.records import Failure, Machine, TargetInfo


def print_devices(
    machine: Machine,
    targets: list[tuple[TargetInfo, Failure | None]],
    problems: list[str],
    console: Console,
) -> None:
    about = [("Machine:", system(machine, [info for info, failure in targets if not failure]))]
    about += [("Warning:", problem) for problem in problems]
    working = [
        [
            f"{info.runtime}-{info.device}",
            info.device_name or (machine.cpu if ":" not in info.device else "unnamed"),
            f"{info.title} {info.version}",
        ]
        for info, failure in targets
        if not failure
    ]
    absent = [
        (
            f"{info.runtime}-{info.device}:",
            "; ".join(filter(None, [info.device_name, failure.reason, failure.remedy])),
        )
        for info, failure in targets
        if failure
    ]
    header = ["target", "device", "runtime"]
    blocks: list[Block] = [Items(about), Table("Ran a test kernel", header, working, numeric=False)]
    if absent:
        blocks += [Heading("Unavailable"), Items(absent)]
    print_blocks(blocks, console)
