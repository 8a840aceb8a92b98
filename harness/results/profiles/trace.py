"""A recording's last runs in the Trace Event format, which Perfetto opens."""

import json

from harness.results.recording import Span


def trace_json(title: str, spans: list[Span]) -> str:
    origin = min(span.start_ns for span in spans)
    place = {"pid": 1, "tid": 1}
    events: list[object] = [{"ph": "M", "name": "process_name", "args": {"name": title}, **place}]
    events += [
        {
            "ph": "X",
            "name": span.name,
            "cat": span.category,
            "ts": (span.start_ns - origin) / 1e3,
            "dur": span.duration_ns / 1e3,
            **place,
        }
        for span in spans
    ]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
