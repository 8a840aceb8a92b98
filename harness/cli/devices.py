"""`harness devices`"""


def devices() -> None:
    """List the targets that this machine can run, and for the rest why not."""
    from rich.console import Console

    from harness.orchestrator.inventory import take_inventory
    from harness.report.devices import print_devices
    from harness.system.progress import on_stderr

    progress = on_stderr()
    try:
        inventory = take_inventory(progress)
    finally:
        progress.clear()
    print_devices(*inventory, Console())
