"""Our greedy loop against transformers' own `generate()`: its tokens, and its speed.

It needs the huggingface extra, and Debian's pocketsphinx-testdata for a clip from LibriVox.
"""

import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from common import CPU_TARGETS, prepared, ratio

from harness.protocol.job import Job
from harness.worker.main import load_backend
from harness.worker.tensors import read_group
from harness.workloads.generation.client import GenerationClient

_CLIP = "/usr/share/pocketsphinx/test/data/librivox/sense_and_sensibility_01_austen_64kb-0870.wav"
_MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"]


def by_transformers(generator: Any, prompt: Any) -> list[int]:
    module, plan = generator.backend._module, generator._plan
    if plan["frames"]:
        prompt = np.pad(prompt, [(0, 0), (0, 0), (0, plan["frames"] - prompt.shape[2])], "edge")
        return list(module.generate(torch.tensor(prompt), use_cache=True)[0].tolist())
    rules = {"max_new_tokens": plan["new_tokens"], "do_sample": False, "eos_token_id": None}
    tokens = torch.tensor(prompt)
    made = module.generate(tokens, attention_mask=torch.ones_like(tokens), use_cache=True, **rules)
    return list(made[0, prompt.shape[1] :].tolist())


def seconds(call: Any, *arguments: Any) -> float:
    start = perf_counter()
    call(*arguments)
    return perf_counter() - start


def each_token(generator: GenerationClient, inputs: Any, count: int) -> float:
    generator._plan["new_tokens"] = count
    started, ended, first_token, *_ = generator.request(inputs)
    return (ended - started - first_token) / 1e9 / (count - 1)


def compare(model: dict[str, Any]) -> None:
    work, expected = prepared(model, CPU_TARGETS), None
    for cell in work.cells:
        job = Job.from_data(Path(), work.job(cell))
        generator, inputs = GenerationClient(load_backend(job)(job)), read_group(job.groups[0][:1])
        generator.backend.load()
        generator.prepare()
        [prompt], facts = inputs.values(), []
        expected = expected or by_transformers(generator, prompt)
        tokens = [
            t for t in generator.infer(inputs)[0][1][0] if t not in (-1, *generator._plan["stop"])
        ]
        facts.append(f"{len(tokens)} tokens, {'the same' if tokens == expected else 'OTHERS'}")
        if job.runtime == "torch":
            pairs = [
                (seconds(generator.request, inputs), seconds(by_transformers, generator, prompt))
                for _ in range(4)
            ]
            facts.append(f"time over generate()'s {ratio(*zip(*pairs, strict=True))} (goal: 1)")
        if not generator._plan["frames"]:
            pairs = [
                (each_token(generator, inputs, 128), each_token(generator, inputs, 16))
                for _ in range(2)
            ]
            growth = ratio(*zip(*pairs, strict=True))
            facts.append(
                f"{1000 * pairs[0][1]:.0f} ms a token, at 128 {growth} of that (goal: 1.5)"
            )
        print(f"{work.model} on {cell.target.label}: {'; '.join(facts)}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (clips := Path(scratch, "clips.csv")).write_text(f"audio\n{_CLIP}\n", encoding="utf-8")
        for name in sys.argv[1:] or _MODELS:
            text = {"generate": {"prompt_tokens": 32, "new_tokens": 32}}
            compare(
                {"huggingface": name}
                | ({"generate": {}, "data": clips} if "whisper" in name else text)
            )
