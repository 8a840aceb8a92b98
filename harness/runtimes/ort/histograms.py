"""Make ONNX Runtime's entropy and percentile calibration independent of the samples' order.

It sizes a histogram's bins by the first batch, and adds bins when a later batch exceeds them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from onnxruntime.quantization import calibrate

# Its own default for entropy, 128, is as many as it merges them into, so it would never clip.
_FEWEST_BINS = 512


@contextmanager
def fixed_bins(ranges: dict[str, Any]) -> Iterator[None]:
    """Have the quantiser's histograms start with each tensor's whole range."""
    collector_class = calibrate.HistogramCollector

    def spanning_collector(**options: Any) -> Any:
        collector = collector_class(
            **options | {"num_bins": max(options["num_bins"], _FEWEST_BINS)}
        )
        collect = collector.collect

        def collect_within_ranges(batch: dict[str, Any]) -> None:
            if new := batch.keys() - collector.histogram_dict.keys():
                collect({name: ranges[name] for name in new})
                for name in new:
                    collector.histogram_dict[name][0][:] = 0  # those were no samples
            collect(batch)

        collector.collect = collect_within_ranges
        return collector

    with patch.object(calibrate, "HistogramCollector", spanning_collector):
        yield


def tensor_ranges(path: Path, reader: Any, settings: dict[str, Any]) -> dict[str, Any]:
    calibrator = calibrate.create_calibrator(
        path,
        None,
        str(path.with_name("ranges.onnx")),
        use_external_data_format=settings["use_external_data_format"],
    )
    for number in range(len(reader)):
        reader.set_range(number, number + 1)
        calibrator.collect_data(reader)
    ends = {name: np.ravel(seen.range_value) for name, seen in calibrator.compute_data().items()}
    # With a zero, since a histogram of magnitudes starts at the least that it is given.
    return {name: np.pad(pair, (0, 1)) for name, pair in ends.items()}
