"""Generation, on tiny models that are built from a configuration."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from journals import Synthetic
from support import harness, require, run_matrix

from harness.data.chats import ChatTemplate
from harness.protocol.engine import Engine
from harness.protocol.failures import UnsupportedError
from harness.protocol.job import GenerationPlan, Job, Model
from harness.results.records import Actual, Generated, GroupInfo
from harness.sources.language_models import implied_keys
from harness.tasks.speech_recognition import words
from harness.tasks.text_generation import Steps, TextGeneration
from harness.workloads.generation import client
from harness.workloads.generation.greedy import generate
from harness.workloads.generation.spec import WORKLOAD

MS = 10**6
CPU = ["torch-cpu", "ort-cpu", "openvino-cpu"]
WORDS = [f"w{number}" for number in range(64)]
TOKENS = {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
TEMPLATE = (
    "{{ bos_token }} {% for m in messages %}{% if m.role == 'tool' %}"
    "{{ raise_exception('no tools') }}{% endif %}w60 {{ m.content }} w61 {% endfor %}"
    "{% if add_generation_prompt %}w62{% endif %}"
)


def saved(folder, architecture, **config):
    """With a tokenizer whose words are w0, w1 and so on."""
    require(find_spec("transformers"), "needs the huggingface extra")
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**TOKENS | config)).eval()
    for weights in model.parameters():  # or it would repeat one token
        if weights.dim() > 1:
            torch.nn.init.normal_(weights, std=1.5 / weights[0].numel() ** 0.5)
    model.save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "w3")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return model


def llama(folder):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    return saved(folder, "LlamaForCausalLM", **sizes, **heads)


def by_transformers(model, prompt, count):
    import torch

    prompt = torch.tensor(prompt)
    mask = {} if prompt.is_floating_point() else {"attention_mask": torch.ones_like(prompt)}
    made = model.generate(prompt, **mask, max_new_tokens=count, do_sample=False)[0].tolist()
    return made[1 if model.config.is_encoder_decoder else prompt.shape[1] :]


def deployed(done, target, *sample):
    """What the script of one target prints."""
    from harness.commands.deploy import deploy_winners
    from harness.results.summary import load
    from harness.system.progress import Progress

    results, folder = load(done.out), done.out / target
    cell = next(cell for cell in results.cells if cell.target == target)
    deploy_winners([done.out], results, [cell], folder, False, Progress())
    script = subprocess.run(
        [sys.executable, folder / "run.py", *sample], capture_output=True, text=True
    )
    assert script.returncode == 0, script.stderr
    return script.stdout.split()


class Counting:
    """It always chooses the token after the last."""

    def start(self, batch, source, length):
        self.fed = []

    def step(self, tokens):
        self.fed.append(tokens.tolist())
        return np.eye(10, dtype=np.float32)[(tokens[:, -1] + 1) % 10]


def test_the_loop_stops_each_sequence_and_can_be_fed_other_tokens():
    plan = {"new_tokens": 4, "context": None, "prefix": [], "banned": [], "banned_first": []}
    inputs, decoder = {"input_ids": np.array([[0, 1], [0, 3]])}, Counting()
    stopped = generate(decoder, plan | {"stop": [4]}, inputs)
    assert stopped.tolist() == [[2, 3, 4, -1], [4, -1, -1, -1]]
    assert generate(decoder, plan | {"stop": []}, inputs).tolist() == [[2, 3, 4, 5], [4, 5, 6, 7]]
    assert decoder.fed[:2] == [[[0, 1], [0, 3]], [[2], [4]]]
    forced = np.array([[7, 7, 1, 0], [1, 1, 1, 1]])
    chosen = generate(decoder, plan | {"stop": []}, inputs, forced=forced)
    assert chosen.tolist() == [[2, 8, 8, 2], [4, 2, 2, 2]]


def prepared_client(model, new_tokens):
    plan = GenerationPlan(new_tokens=new_tokens, context=None, end=[], stop=[])
    job = Job(Path(), model=Model(generation=plan), groups=[[{"shape": [2, 2]}]])
    backend = SimpleNamespace(job=job, combined=(), prepare_decoder=lambda batch: model)
    generating = client.GenerationClient(backend)
    generating.prepare()
    return generating


def test_a_request_is_split_at_its_first_token(monkeypatch):
    """Reading the prompt takes 70 ns on this clock, and each further token takes 10."""
    now = [0]

    class Timed(Counting):
        def step(self, tokens):
            now[0] += 10 if self.fed else 70
            return super().step(tokens)

    monkeypatch.setattr(client, "perf_counter_ns", lambda: now[0])
    generating = prepared_client(Timed(), new_tokens=4)
    started, ended, *parts = generating.request({"input_ids": np.array([[0, 1], [0, 3]])})
    assert ended - started == 100
    after_a_wait = generating.name_parts(5, *parts)
    assert after_a_wait == {"first_token_ns": 75, "steps": 4, "tokens": 8}


def test_the_first_token_of_a_batch_is_that_of_its_slowest_row(monkeypatch):
    now = [0]

    class RowByRow(Engine):
        route, logits = "a loop", None

        def generate(self, plan, inputs, on_token):
            for now[0], row in [(30, 0), (40, 0), (70, 1), (80, 1)]:
                on_token(row, 5)

    monkeypatch.setattr(client, "perf_counter_ns", lambda: now[0])
    generating = prepared_client(RowByRow(), new_tokens=2)
    assert generating.request({"input_ids": np.zeros((2, 2), int)}) == (0, 80, 70, 2, 4)

    RowByRow.streams, generating.backend.job.scenario["max_tpot"] = False, 1
    with pytest.raises(UnsupportedError, match="all its tokens at the end"):
        generating.prepare()


def test_a_closed_loop_counts_the_tokens_that_it_made_whatever_the_weights():
    run = Synthetic()
    run.workload(groups=[GroupInfo(dims={"n": n}, weight=n, items=1) for n in (9, 1)])
    counts = [10, 128]
    made = Generated(first_token_ns=[MS] * 2, steps=counts, tokens=counts, route="a loop")
    samples = {"samples_ns": [10 * MS, 128 * MS], "execute_ns": None, "requests_per_s": 2}
    run.cell("ort-cpu", [100], spec={"generate": True, "concurrency": 2}, generated=made, **samples)
    assert run.results().cell().generation.tokens_per_s == pytest.approx(138)


def test_the_figures_of_tokens_come_from_the_requests_that_count():
    run = Synthetic(runs=3, average_last=2)
    made = Generated(
        first_token_ns=[900 * MS, 60 * MS, 80 * MS], steps=[4] * 3, tokens=[8] * 3, route="a loop"
    )
    samples = {"samples_ns": [999 * MS, 90 * MS, 110 * MS], "execute_ns": None}
    run.cell("ort-cpu", [100], spec={"generate": True}, generated=made, **samples)
    found = run.results().cell().generation
    assert (found.ttft_ms, found.tpot_ms, found.tokens_per_s) == pytest.approx((70, 10, 80))
    assert found.tpot_percentiles_ms == {"p50": 10}


def test_nothing_is_scored_past_the_end_of_the_references_text():
    task, expected = TextGeneration(end=[2]), Steps(np.array([5, 6, 2, 7, 7, 7]), None, None)
    chosen = expected._replace(tokens=np.array([5, 9, 2, 7, 7, 7]))
    assert task.agreement(chosen, expected) == pytest.approx(2 / 3)
    assert task.length(expected) == 3


def test_the_divergence_and_the_perplexity_are_those_of_pytorch():
    import torch

    random, task = np.random.default_rng(0), TextGeneration()
    exact = [random.normal(0, 3, (length, 500)) for length in (3, 9)]
    rounded = [logits + random.normal(0, 0.3, logits.shape) for logits in exact]
    compared = [
        task.compare(*(Steps(side.argmax(axis=1), np.arange(len(side)), side) for side in pair))
        for pair in zip(rounded, exact, strict=True)
    ]
    scores = task.measure(compared, np.ones(2)).scores
    ours, theirs = (torch.tensor(np.vstack(side)).log_softmax(1) for side in (rounded, exact))
    kl = torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    surprisal = torch.nn.functional.nll_loss(ours, theirs.argmax(1))
    assert scores == pytest.approx(
        {
            "kl": kl.item(),
            "perplexity_rise": kl.expm1().item(),
            "perplexity": surprisal.exp().item(),
        }
    )


@pytest.mark.parametrize(("unused", "codes"), [(["AVX", "AVX2"], ["slow_build"]), ([], [])])
def test_a_build_that_lacks_the_cpus_instruction_sets_is_never_ranked_unsaid(unused, codes):
    run, actual = Synthetic(), Actual(device="cpu", unused_instruction_sets=unused)
    run.cell("llamacpp-cpu", 100, actual=actual)
    assert [warning.code for warning in run.results().cell().warnings] == codes


def test_goodput_counts_the_requests_that_meet_both_limits():
    run = Synthetic(runs=4, average_last=4)
    first, whole = np.array([40, 60, 40, 40]) * MS, np.array([70, 90, 160, 80]) * MS
    made = Generated(first_token_ns=first, steps=[4] * 4, tokens=[4] * 4, route="a loop")
    limits = {"generate": True, "max_ttft": 50, "max_tpot": 20}
    run.cell("ort-cpu", [100], spec=limits, generated=made, samples_ns=whole, execute_ns=None)
    assert run.results().cell().goodput_per_s == pytest.approx(10 * 2 / 4)


@pytest.mark.parametrize(
    ("architecture", "has_data", "implied"),
    [
        ("LlamaForCausalLM", False, {"generate": {"new_tokens": 64}}),
        ("GPT2LMHeadModel", True, {"generate": True}),
        ("WhisperForConditionalGeneration", True, {"generate": True}),
        ("LlamaForSequenceClassification", False, {}),
    ],
)
def test_tune_generates_with_a_language_model(architecture, has_data, implied, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    assert implied_keys({"huggingface": str(tmp_path)}, has_data) == implied


@pytest.mark.parametrize(("tokens", "codes"), [([5, 2, 7, 7, 7, 7], ["short_text"]), ([5] * 6, [])])
def test_a_reference_that_ends_at_once_gives_a_warning(tokens, codes):
    group = SimpleNamespace(reference=[SimpleNamespace(read=lambda: np.array([tokens]))])
    warnings = WORKLOAD.warnings({"end": [2], "new_tokens": 6}, [group])
    assert [warning.code for warning in warnings] == codes


def test_a_chat_template_takes_texts_and_messages_and_is_applied_once():
    template = ChatTemplate(TEMPLATE, {"bos_token": "w1"}, ["w60"])
    assert template.prompt("w5") == "w1 w60 w5 w61 w62"
    assert template.prompt(template.prompt("w5")) == template.prompt("w5")
    chat = [{"role": "system", "content": "w8"}, {"role": "user", "content": "w5"}]
    assert template.prompt(chat) == "w1 w60 w8 w61 w60 w5 w61 w62"
    for_training = ChatTemplate("{% generation %}w1{%- endgeneration %}", {}, [])
    assert for_training.prompt("w5") == "w1"
    with pytest.raises(ValueError, match="refuses it: no tools"):
        template.prompt([{"role": "tool", "content": "w5"}])


@pytest.mark.slow
def test_a_chat_model_is_measured_scored_and_deployed_in_its_template(tmp_path):
    import transformers

    model = llama(tmp_path / "llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "llama", bos_token="w1")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path / "llama")
    chat = [{"role": "user", "content": "w5 w6"}, {"role": "assistant", "content": "w9 w9 w9"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}) + "\n")
    (tmp_path / "texts.csv").write_text("prompt\nw5 w6\n")
    models = [
        {"name": "chats", "generate": {"new_tokens": 3}, "data": "chats.jsonl"},
        {"name": "raw", "generate": {"new_tokens": 3, "chat": False}, "data": "texts.csv"},
        {"name": "story", "generate": {"new_tokens": 3, "prompt_tokens": 9}},
    ]
    models = [entry | {"huggingface": "./llama"} for entry in models]
    env = {"HARNESS_KEEP_JOBS": str(tmp_path / "jobs")}
    done = run_matrix(tmp_path, models=models, targets=["torch-cpu"], env=env)
    assert done.code == 0, done.stdout + done.stderr
    jobs = (json.loads(file.read_bytes()) for file in tmp_path.glob("jobs/*/job.json"))
    timed = [job["groups"][0][0] for job in jobs if job.get("groups")]
    prompts = {tuple(np.fromfile(tensor["file"], np.int64).tolist()) for tensor in timed}
    [story] = prompts - {(1, 60, 5, 6, 61, 62), (5, 6)}
    assert (len(prompts), len(story), story[-2:]) == (3, 9, (61, 62))
    answer = by_transformers(model, [[1, 60, 5, 6, 61, 62]], 26)
    expected = tokenizer.decode(answer, skip_special_tokens=True).split()
    assert deployed(done, "torch-cpu", "w5 w6") == expected


def test_words_are_compared_without_case_and_punctuation():
    assert words(" He wasn\u2019t ill-disposed, Mr. 好的!") == [
        "he",
        "wasnt",
        "ill",
        "disposed",
        "mr",
        "好",
        "的",
    ]


@pytest.mark.slow
def test_a_causal_model_on_every_runtime(tmp_path):
    require(find_spec("nncf"), "needs the nncf extra")
    model = llama(tmp_path / "llama")
    (tmp_path / "prompts.csv").write_text("prompt\nw5 w6 w7\nw9 w8 w4\nw9 w30 w31 w32 w33\n")
    entry = {"huggingface": "./llama", "generate": {"new_tokens": 9}, "data": "prompts.csv"}
    lower = {"runtime": ["ort", "openvino"], "precision": ["int8", "int4"]}
    others = [{"runtime": "ort", "precision": "fp16"}]
    done = run_matrix(tmp_path, models=[entry], batch_sizes=[2], targets=[*CPU, lower, *others])
    for target in CPU:
        cell = done.cell(target)
        made = cell["generation"]
        assert cell["status"] == "ok", cell["reason"]
        assert (made["agreement"], cell["quality"]["scores"]["agreement"]) == (1, 1)
        assert cell["quality"]["scores"]["kl"] < 1e-5
        assert cell["error"] < 1e-4
        assert made["new_tokens"] == 9
        assert 0 < made["ttft_percentiles_ms"]["p50"] < cell["median_ms"]
        assert made["tokens_per_s"] == pytest.approx(2 * 9 * 1000 / cell["mean_ms"])
        expected = [
            WORDS[token] for token in by_transformers(model, [[5, 6, 7]], 29)
        ]  # a full context
        assert deployed(done, target, "w5 w6 w7") == expected
    assert done.cell("openvino-cpu")["actual"]["cache_precision"] == "fp32"
    for cell in done.cells[3:7]:
        assert cell["actual"]["precision"] == cell["spec"]["precision"], cell
        assert 1e-4 < cell["error"] < 1
    assert done.cell("ort-cpu-fp16")["error"] < 0.02
    assert (
        len(json.loads(harness("pick", done.out, "--for", "ttft", "--json").stdout)["picks"]) == 1
    )


@pytest.mark.slow
def test_a_generation_under_each_load_on_every_runtime(tmp_path):
    """Clients that shared a cache would choose other tokens than the reference."""
    llama(tmp_path / "llama")
    entry = {"huggingface": "./llama", "generate": {"prompt_tokens": 6, "new_tokens": 5}}
    runtimes = {"runtime": ["torch", "ort", "openvino"], "concurrency": 2, "threads": 1}
    done = run_matrix(
        tmp_path, models=[entry], targets=[runtimes, runtimes | {"rate": 20}], duration=1
    )
    assert done.code == 0, done.stdout + done.stderr
    assert len(done.cells) == 6
    for cell in done.cells:
        made = cell["generation"]
        assert (cell["status"], made["agreement"], made["new_tokens"]) == ("ok", 1, 5), cell
        assert cell["error"] < 1e-4
        assert 0 < made["ttft_percentiles_ms"]["p50"] < cell["median_ms"]
        assert made["tpot_percentiles_ms"]["p50"] > 0
        assert made["tokens_per_s"] == pytest.approx(5 * cell["items_per_s"])
    for target in (done.cells[1]["target"], done.cells[5]["target"]):
        assert "ms" in " ".join(deployed(done, target))


@pytest.mark.slow
def test_a_model_with_an_encoder(tmp_path):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    model = saved(tmp_path / "t5", "T5ForConditionalGeneration", decoder_start_token_id=0, **sizes)
    entry = {"huggingface": "./t5", "generate": {"prompt_tokens": [4, 6], "new_tokens": 5}}
    done = run_matrix(tmp_path, models=[entry], targets=["ort-cpu", "openvino-cpu"])
    assert done.code == 0, done.stdout
    assert {cell["model"] for cell in done.cells} == {"t5[prompt_tokens=4]", "t5[prompt_tokens=6]"}
    assert [cell["generation"]["agreement"] for cell in done.cells] == [1] * 4
    expected = [WORDS[token] for token in by_transformers(model, [[5, 6, 7]], 5)]
    assert deployed(done, "openvino-cpu", "w5 w6 w7")[:5] == expected


@pytest.mark.slow
def test_speech_has_a_word_error_rate_and_a_real_time_factor(tmp_path):
    import soundfile

    sizes = {"d_model": 32, "max_source_positions": 100, "max_target_positions": 8}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    model = saved(
        tmp_path / "ear", "WhisperForConditionalGeneration", decoder_start_token_id=1,
        begin_suppress_tokens=[2], **sizes,
    )  # fmt: skip
    import torch
    import transformers

    extractor = transformers.WhisperFeatureExtractor(chunk_length=2)
    extractor.save_pretrained(tmp_path / "ear")
    sound = np.random.default_rng(0).uniform(-0.5, 0.5, 8000).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", sound, 16000, "FLOAT")
    features, tokens = torch.tensor(extractor(sound, sampling_rate=16000).input_features), [1]
    while len(tokens) < 8 and tokens[-1] != 2:  # with no cache
        logits = model(features, decoder_input_ids=torch.tensor([tokens])).logits[0, -1]
        logits[2] -= 99 * (len(tokens) == 1)
        tokens.append(int(logits.argmax()))
    said = [WORDS[token] for token in tokens[1:]]
    (tmp_path / "clips.csv").write_text(f"path,transcript\na.wav,{' '.join(said).upper()} more.\n")

    entry = {"huggingface": "./ear", "generate": {}, "data": "clips.csv"}
    done = run_matrix(tmp_path, models=[entry], targets=["ort-cpu"])
    assert done.code == 0, done.stdout + done.stderr
    [cell] = done.cells
    assert cell["quality"]["metric"] == "wer"
    assert cell["quality"]["scores"]["verbatim_wer"] == pytest.approx(1 / (len(said) + 1))
    assert cell["generation"]["real_time_factor"] == pytest.approx(cell["mean_ms"] / 500)
    assert deployed(done, "ort-cpu", tmp_path / "a.wav") == said

    soundfile.write(tmp_path / "a.wav", np.tile(sound, 5), 16000)
    refused = run_matrix(tmp_path, models=[entry], targets=["ort-cpu"])
    assert (refused.code, "the model's input window is 2 s" in refused.stderr) == (2, True)


@pytest.mark.slow
def test_what_cannot_generate_is_refused_and_a_forward_pass_says_so(tmp_path):
    llama(tmp_path / "llama")
    saved(tmp_path / "bert", "BertModel", hidden_size=8, num_attention_heads=1, num_hidden_layers=1)
    models = [
        {"huggingface": "./llama", "generate": {"prompt_tokens": 30, "new_tokens": 3}},
        {"huggingface": "./bert", "generate": None},
    ]
    done = run_matrix(tmp_path, models=models)
    assert (done.code, done.out.exists()) == (2, False)
    assert "past the context length of 32" in done.stderr
    assert "BertModel does not generate" in done.stderr

    once = {"huggingface": "./llama", "dims": {"sequence_length": 4}}
    done = run_matrix(tmp_path, models=[once], targets=["torch-cpu"])
    for output in (done.stdout, harness("pick", done.out).stdout):
        assert "one forward pass, not a generation" in " ".join(output.split())
