"""The `profile` task: run a model under its runtime's profiler, as the orchestrator commands."""

import json
from functools import partial
from time import perf_counter_ns
from typing import cast

from harness.protocol.channel import Channel
from harness.protocol.job import Job
from harness.protocol.tensors import Inputs
from harness.worker.backends import load_backend
from harness.worker.profiler import Profiler, Steps
from harness.worker.tensors import read_group


def perform(job: Job, channel: Channel) -> None:
    profiler = cast(Profiler, load_backend(job)(job))
    with profiler.explaining(), profiler.thread_context():
        for phase, step in (("load", profiler.load), ("prepare", profiler.prepare)):
            channel.announce(phase)
            step()
        inputs = read_group(job.groups[0])
        profiler.set_inputs(inputs)
        run = partial(_run, profiler, inputs)
        channel.announce("first_run")
        profiler.warm(run, 1)
        channel.send("ready")

        channel.announce("profile")
        steps = []
        for command, *numbers in channel.commands():
            if command == "finish":
                break
            warmups, runs = map(int, numbers)
            profiler.warm(run, warmups)
            steps += profiler.watch(run, runs)
            channel.send("turn")
        else:
            return  # the orchestrator is gone

        channel.announce("finish")
        recording = profiler.finish(len(steps)).as_data(steps)
        (job.folder / "recording.json").write_text(json.dumps(recording), encoding="ascii")
        channel.send("result")


def _run(profiler: Profiler, inputs: Inputs) -> Steps:
    full, clock = not profiler.job.inference_only, perf_counter_ns
    profiler.reset_state()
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
