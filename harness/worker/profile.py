"""The `profile` task: run a model under its runtime's profiler, as the orchestrator commands."""

import json
from time import perf_counter_ns

from harness.worker.channel import Channel
from harness.worker.job import Job
from harness.worker.profilers import load_profiler
from harness.worker.profilers.base import Profiler, Steps
from harness.worker.tensors import Inputs, read_group


def perform(job: Job, channel: Channel) -> None:
    profiler = load_profiler(job.runtime)(job)
    with profiler.explaining(), profiler.thread_context():
        for phase, step in (("load", profiler.load), ("prepare", profiler.prepare)):
            channel.announce(phase)
            step()
        inputs = read_group(job.groups[0])
        profiler.set_inputs(inputs)
        channel.announce("first_run")
        _run(profiler, inputs)
        channel.send("ready")

        channel.announce("profile")
        warmups, steps = 1, []
        for command, *numbers in channel.commands():
            if command == "finish":
                break
            runs = int(numbers[0])
            if command == "warm":
                for _ in range(runs):
                    _run(profiler, inputs)
                warmups += runs
                profiler.end_warmup(warmups)
            else:
                steps += profiler.watch(lambda: _run(profiler, inputs), runs)
            channel.send("turn")
        else:
            return  # the orchestrator is gone

        channel.announce("finish")
        recording = profiler.finish(len(steps)).as_data(steps)
        (job.folder / "recording.json").write_text(json.dumps(recording), encoding="ascii")
        channel.send("result")


def _run(profiler: Profiler, inputs: Inputs) -> Steps:
    full, clock = not profiler.job.inference_only, perf_counter_ns
    start = filled = clock()
    if full:
        profiler.set_inputs(inputs)
        filled = clock()
    profiler.execute()
    executed = fetched = clock()
    if full:
        outputs = profiler.get_outputs()
        fetched = clock()
        del outputs
    profiler.release_outputs()
    return Steps(filled - start, executed - filled, fetched - executed, clock() - fetched)
