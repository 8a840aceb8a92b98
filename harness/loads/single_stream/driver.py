"""Single stream in a worker: the loop that made the first run goes on."""

from harness.worker.driver import Driver, Measurement


class SingleStreamDriver(Driver):
    def run(self, amount: int, warmup_ns: int) -> None:
        self.first.run(amount, warmup_ns)

    def measurement(self) -> Measurement:
        return Measurement(self.first.total_ns, self.first.execute_ns, self.first)
