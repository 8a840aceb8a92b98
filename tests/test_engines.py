"""The engines, each in its own environment, on tiny models that are built from a configuration."""

import re
import subprocess
import sys

import numpy as np
import pytest
from support import harness, require, run_matrix, write_matrix
from test_generation import by_transformers, saved

from harness import registry
from harness.commands.deploy import deploy_winners
from harness.results.summary import load
from harness.system.cache import Cache
from harness.system.environments import own_python
from harness.system.progress import Progress

FROM_WHEELS = ["ctranslate2", "openvino_genai", "ort_genai"]
ENGINES = [
    *(pytest.param(name, marks=pytest.mark.slow) for name in FROM_WHEELS),
    pytest.param("llamacpp", marks=pytest.mark.extended),
]
PROMPTS = ["The cat sat on", "One two three four", "Once upon a time"]
TEMPLATE = "{% for m in messages %}<|endoftext|>{{ m.content }}{% endfor %}<|endoftext|>Answer:"


def from_the_hub(load, name):
    try:
        return load(name)
    except OSError as error:
        return require(False, f"cannot download {name}: {error}")


def language_model(folder, architecture="Qwen3ForCausalLM"):
    """It has a real tokenizer, since llama.cpp converts only those that it knows."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 48}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    # As in many chat models, the padding token is also one of the template's.
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 50256)
    model = saved(
        folder, architecture, vocab_size=50257, num_hidden_layers=2, **sizes, **heads, **tokens
    )
    from transformers import AutoTokenizer

    tokenizer = from_the_hub(AutoTokenizer.from_pretrained, "distilbert/distilgpt2")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    (folder.parent / "prompts.csv").write_text("\n".join(["prompt", *PROMPTS]))
    return model, tokenizer


def answer_by_transformers(model, tokenizer, text):
    prompt = tokenizer(f"<|endoftext|>{text}<|endoftext|>Answer:").input_ids
    return tokenizer.decode(by_transformers(model, [prompt], 48 - len(prompt))).strip()


def deployed(done, cell, *sample):
    """Run a cell's script in the engine's environment, with the libraries that it lacks."""
    results, folder = load(done.out), done.out / f"deploy-{len(list(done.out.iterdir()))}"
    chosen = results.cell(cell["model"], cell["batch_size"], cell["target"])
    deploy_winners([done.out], results, [chosen], folder, False, Progress())
    assert "tokenizers" not in (folder / "requirements.txt").read_text().split()  # unpinned
    packages = registry.runtime(chosen.spec.runtime).packages
    python = own_python(packages, Cache(), Progress()).command[0]
    libraries = [entry for entry in sys.path if entry.endswith("-packages")]
    driver = (
        f"import runpy, sys; sys.path += {libraries}; sys.modules['torch'] = None; "
        "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    script = subprocess.run(
        [python, "-I", "-X", "utf8", "-c", driver, folder / "run.py", *sample],
        capture_output=True,
        encoding="utf-8",
    )
    assert script.returncode == 0, script.stderr
    return script.stdout.strip()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_language_model_is_measured_scored_and_deployed(engine, tmp_path):
    model, tokenizer = language_model(tmp_path / "tiny")
    entry = {"huggingface": "./tiny", "generate": {"new_tokens": 6}, "data": "prompts.csv"}
    precisions = [p for p in ("fp32", "int8", "int4") if p in registry.runtime(engine).precisions]
    targets = [
        {"runtime": engine, "precision": precisions},
        {"runtime": engine, "concurrency": 2, "max_ttft": "60s", "name": "loaded"},
    ]
    exclude = [{"batch_size": 2, "target": ["*int*", "loaded"]}]
    done = run_matrix(
        tmp_path, models=[entry], batch_sizes=[1, 2], targets=targets, exclude=exclude, duration=0.3
    )
    exact = [done.cell(f"{engine}-cpu", 1), done.cell(f"{engine}-cpu", 2), done.cell("loaded", 1)]
    for cell in exact:
        assert cell["status"] == "ok", cell["reason"]
        made, scores = cell["generation"], cell["quality"]["scores"]
        assert (made["agreement"], made["new_tokens"], scores["agreement"]) == (1, 6, 1)
        assert made["tokens_per_s"] == pytest.approx(6 * cell["items_per_s"])
        assert 0 < made["ttft_ms"] < cell["mean_ms"]
        assert (cell["error"] < 1e-4, scores["kl"] < 1e-5) == (True, True)
        assert cell["bits_per_weight"] == pytest.approx(32, abs=0.5)
    assert exact[2]["goodput_per_s"] == pytest.approx(exact[2]["items_per_s"])
    ladder = [done.cell(f"{engine}-cpu-{precision}", 1) for precision in precisions[1:]]
    divergences = [cell["quality"]["scores"]["kl"] for cell in (exact[0], *ladder)]
    bits = [cell["bits_per_weight"] for cell in (exact[0], *ladder)]
    assert divergences == sorted(set(divergences))
    assert bits == sorted(set(bits), reverse=True)
    assert deployed(done, exact[0], PROMPTS[0]) == answer_by_transformers(
        model, tokenizer, PROMPTS[0]
    )
    assert deployed(done, exact[2]).endswith("items/s")


@pytest.mark.slow
def test_a_model_with_an_encoder_runs_on_the_one_engine_that_has_it(tmp_path):
    import transformers

    name = "google-t5/t5-small"
    model = from_the_hub(transformers.AutoModelForSeq2SeqLM.from_pretrained, name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = "translate English to German: The house is small."
    (tmp_path / "prompts.csv").write_text(f"prompt\n{prompt}\n")
    entry = {"huggingface": name, "generate": {}, "data": "prompts.csv"}
    done = run_matrix(tmp_path, models=[entry], targets=["ct2", "llama.cpp"])
    cell = done.cell("ctranslate2-cpu")
    assert (cell["status"], cell["generation"]["agreement"]) == ("ok", 1), cell["reason"]
    assert cell["quality"]["scores"]["kl"] < 1e-5
    expected = by_transformers(model, [tokenizer(prompt).input_ids], 30)
    assert cell["generation"]["new_tokens"] == len(expected)
    assert deployed(done, cell, prompt) == tokenizer.decode(expected, skip_special_tokens=True)
    assert done.cell("llamacpp-cpu")["reason"] == "llama.cpp runs no text models with an encoder"


@pytest.mark.extended
def test_tune_generates_on_an_engine_and_scores_it_without_data(tmp_path):
    language_model(tmp_path / "tiny")
    entry = {"huggingface": "./tiny", "generate": {"prompt_tokens": 12, "new_tokens": 8}}
    matrix = write_matrix(tmp_path, models=[entry], targets=["torch-cpu", "ct2"])
    done = harness("tune", matrix, "--time", "4m", "--out", tmp_path / "tuned")
    assert done.code == 0, done.stdout
    assert re.search(r"screening.*(ctranslate2[\w-]*)", done.stderr)[1] == "ctranslate2-cpu-int8"
    [search] = load(tmp_path / "tuned").searches
    assert (search.samples, search.untried) == (32, [])
    assert (tmp_path / "tuned/deploy/run.py").exists()


@pytest.mark.extended
def test_whisper_gives_the_references_text_on_three_engines(tmp_path):
    """Their converters know only real Whispers. This one hears words in a hum."""
    import soundfile
    import transformers

    name = "openai/whisper-tiny"
    from_the_hub(transformers.AutoConfig.from_pretrained, name)
    soundfile.write(tmp_path / "a.wav", np.sin(np.arange(16000) / 20) / 4, 16000)
    (tmp_path / "clips.csv").write_text("path\na.wav\n")
    entry = {"huggingface": name, "generate": {}, "data": "clips.csv"}
    done = run_matrix(tmp_path, models=[entry], targets=["torch-cpu", *FROM_WHEELS], runs=2)
    assert set(done.statuses.values()) == {"ok"}, done.stdout
    assert {cell["quality"]["score"] for cell in done.cells} == {1}
    assert len({cell["generation"]["new_tokens"] for cell in done.cells}) == 1
    assert done.cell("ctranslate2-cpu")["generation"]["tpot_ms"] is None  # it does not stream
    texts = {deployed(done, cell, tmp_path / "a.wav") for cell in done.cells[1:]}
    assert len(texts) == 1


@pytest.mark.extended
def test_a_users_gguf_file_is_judged_against_its_reference_or_said_to_be_unchecked(tmp_path):
    model, tokenizer = language_model(tmp_path / "tiny", "LlamaForCausalLM")
    asked = {"generate": {"prompt_tokens": 12, "new_tokens": 4}}
    target = {"runtime": "llama.cpp", "precision": ["fp32", "int8"]}
    made = run_matrix(tmp_path, models=[{"huggingface": "./tiny", **asked}], targets=[target])
    for cell in made.cells:
        deployed(made, cell, "Hello")
    exact, rounded = sorted(made.out.glob("deploy-*/model/*.gguf"), key=lambda f: -f.stat().st_size)
    models = [
        {"name": "judged", "gguf": rounded, "reference": "./tiny", **asked},
        {"name": "alone", "gguf": exact, **asked},
    ]
    done = run_matrix(tmp_path, models=models)
    judged, alone = (done.cell("llamacpp-cpu", model=name) for name in ("judged", "alone"))
    assert judged["lower_precision"] == "int8"
    assert judged["quality"]["scores"] == made.cell("llamacpp-cpu-int8")["quality"]["scores"]
    assert "unchecked_output" in [warning["code"] for warning in alone["warnings"]]
    assert (alone["status"], alone["quality"], alone["error"]) == ("ok", None, None)
    assert deployed(done, alone, "Hello") == answer_by_transformers(model, tokenizer, "Hello")
    assert deployed(done, judged, "Hello") == deployed(made, made.cells[1], "Hello")

    (cut := tmp_path / "cut.gguf").write_bytes(exact.read_bytes()[:-100_000])
    refused = harness("run", cut)
    assert (refused.code, "is cut short" in refused.stderr) == (2, True)
    saved(tmp_path / "other", "LlamaForCausalLM", hidden_size=32, num_hidden_layers=1)
    refused = harness("run", exact, "--reference", tmp_path / "other")
    assert (refused.code, "was not made from it" in " ".join(refused.stderr.split())) == (2, True)
