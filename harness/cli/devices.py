"""`harness devices`"""


def devices() -> None:
    """List the targets that this machine can run, and for the rest why not."""
    from rich.console import Console

    from harness.orchestrator.inventory import take_inventory
    from harness.report.devices import print_devices
    from harness.system.progress import shown

    with shown() as progress:
        inventory = take_inventory(progress)
    print_devices(*inventory, Console())
