"""Our requests against a bare loop on each engine, in int8. The goal is a ratio within 5% of 1.

Each pair runs in its engine's own environment. The bare loop loads the same file by itself, and
uses the engine as its documentation does.
"""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter_ns, sleep
from typing import Any

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT_TOKENS = _NEW_TOKENS = 64
_PAIRS = 30

Tick = Callable[[], None]  # is called at each token
Request = Callable[[Any, Tick], None]


def llamacpp(path: Path, settings: dict[str, Any]) -> Request:
    import llama_cpp
    import numpy as np

    threads = dict.fromkeys(("n_threads", "n_threads_batch"), settings["threads"])
    model = llama_cpp.Llama(str(path), n_ctx=256, flash_attn=True, verbose=False, **threads)

    def request(prompt: Any, tick: Tick) -> None:
        model.reset()
        pending = prompt[0].tolist()
        for _ in range(_NEW_TOKENS):
            model.eval(pending)
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            pending = [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())]
            tick()

    return request


def ort_genai(path: Path, settings: dict[str, Any]) -> Request:
    import onnxruntime_genai as og

    config = og.Config(str(path.parent))
    options = {"session_options": {"intra_op_num_threads": settings["threads"]}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    model = og.Model(config)

    def request(prompt: Any, tick: Tick) -> None:
        parameters, length = og.GeneratorParams(model), _PROMPT_TOKENS + _NEW_TOKENS
        parameters.set_search_options(min_length=length, max_length=length, do_sample=False)
        generator = og.Generator(model, parameters)
        generator.append_tokens(prompt)
        for _ in range(_NEW_TOKENS):
            generator.generate_next_token()
            tick()

    return request


def openvino_genai(path: Path, settings: dict[str, Any]) -> Request:
    import openvino as ov
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False
    model = genai.ContinuousBatchingPipeline(path.parent, scheduler, "CPU", settings["properties"])
    config = genai.GenerationConfig(max_new_tokens=_NEW_TOKENS, ignore_eos=True)

    def request(prompt: Any, tick: Tick) -> None:
        handle = model.add_request(0, ov.Tensor(prompt.copy()), config)
        while model.has_non_finished_requests():
            model.step()
            handle.read()
            tick()

    return request


def ctranslate2(path: Path, settings: dict[str, Any]) -> Request:
    import ctranslate2

    model = ctranslate2.Generator(str(path.parent), **settings["arguments"])
    words = json.loads((path.parent / "vocabulary.json").read_bytes())

    def request(prompt: Any, tick: Tick) -> None:
        spelt = [words[token] for token in prompt[0]]
        for _ in model.generate_tokens(spelt, max_length=_NEW_TOKENS, end_token=[]):
            tick()

    return request


_BARE = {loop.__name__: loop for loop in (llamacpp, ort_genai, openvino_genai, ctranslate2)}


def alternate(fields: dict[str, Any]) -> list[list[int]]:
    """Return, for each pair, our time to the first token and for the rest, then the bare loop's."""
    from harness.protocol.job import Job
    from harness.worker.main import load_backend
    from harness.worker.tensors import read_group
    from harness.workloads.generation.client import GenerationClient

    job = Job.from_data(Path(), fields)
    ours, inputs = GenerationClient(load_backend(job)(job)), read_group(job.groups[0])
    ours.backend.load()
    ours.prepare()
    bare, pairs = _BARE[job.runtime](Path(job.model.path), job.settings), []
    ticks: list[int] = []
    for _ in range(1 + _PAIRS):
        sleep(0.3)  # until the other's threads stop spinning
        started, ended, first, *_ = ours.request(inputs)
        sleep(0.3)
        ticks[:] = [perf_counter_ns()]
        bare(inputs["input_ids"], lambda: ticks.append(perf_counter_ns()))
        assert len(ticks) == 1 + _NEW_TOKENS
        pairs.append([first, ended - started - first, ticks[1] - ticks[0], ticks[-1] - ticks[1]])
    return pairs[1:]


def main() -> None:
    from statistics import median

    from common import ROOT, prepared, ratio

    from harness.build.workers import launchers_for
    from harness.system.cache import Cache
    from harness.system.processes.process import child_environment
    from harness.system.progress import Progress

    sizes = {"prompt_tokens": _PROMPT_TOKENS, "new_tokens": _NEW_TOKENS}
    targets = [{"runtime": list(_BARE), "precision": "int8"}]
    work = prepared({"huggingface": _MODEL, "generate": sizes}, targets)
    for cell in work.cells:
        python = launchers_for(cell.target, Cache(), Progress()).trial.command[0]
        variables = {"PYTHONPATH": str(ROOT), **cell.target.runtime_spec.environment}
        printed = subprocess.check_output(
            [python, __file__, json.dumps(work.job(cell))], env=child_environment(variables)
        )
        first, rest, bare_first, bare_rest = zip(*json.loads(printed.splitlines()[-1]), strict=True)
        print(
            f"{cell.target.label}: the first token takes {median(first) / 1e6:.0f} ms, "
            f"{ratio(first, bare_first)} of a bare loop's; each further one "
            f"{median(rest) / 1e6 / (_NEW_TOKENS - 1):.1f} ms, {ratio(rest, bare_rest)}"
        )


if __name__ == "__main__":
    print(json.dumps(alternate(json.loads(sys.argv[1])))) if sys.argv[1:] else main()
