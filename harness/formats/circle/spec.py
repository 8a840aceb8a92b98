"""Circle files, which onert runs."""

from harness.protocol.format import Format, Reference

FORMAT = Format(
    title="circle",
    key="circle",
    suffix=".circle",
    references=[Reference("onert on the CPU", "onert")],
    describe="harness.formats.circle.describe:describe",
    export="harness.formats.circle.export:export",
    static=True,
)
