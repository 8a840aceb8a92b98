"""Describe a Hugging Face model that is to generate: its prompt, and the rules of its loop."""

import inspect
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from harness.build.requests import Describe, Description
from harness.data import prompts
from harness.data.chats import ChatTemplate
from harness.data.media.text import Tokenizing
from harness.errors import suggest
from harness.formats.torch.describe import FoundModule, describe_module
from harness.formats.torch.modules import library
from harness.matrix.axes import DeclaredInput
from harness.matrix.field_types import listed
from harness.matrix.models import GenerateSpec, ModelSpec
from harness.protocol.engine import WAVEFORM
from harness.protocol.failures import InvalidError, one_line
from harness.protocol.job import GenerationPlan
from harness.sources import preprocessors
from harness.sources.hub import Repository

_RULES = "generation_config.json"
_NOT_APPLIED = {
    "do_sample": False,
    "num_beams": 1,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
}


def describe(
    task: Describe, found: FoundModule, repository: Repository, config: Any, out: Path
) -> Description:
    """`out/preprocessor` gets what turns a text or a clip into a prompt, and tokens into text."""
    transformers, model = library("transformers"), task.model
    architecture = getattr(transformers, str(found.recipe.name))
    _check_able(architecture, config)
    rules = transformers.GenerationConfig.from_model_config(config)
    if repository.any_of([_RULES]):
        found.files.append(repository.required(_RULES))
        rules = transformers.GenerationConfig.from_pretrained(found.files[-1].parent)
    plan, prompt = _plan(model, config, rules), _prompt(model, config)
    if isinstance(length := (prompt.shape or [])[-1], int) and not plan.frames:
        plan.check_prompt(length, "generate")
    if own := [
        k for k, usual in _NOT_APPLIED.items() if getattr(rules, k, None) not in (None, usual)
    ]:
        found.notes.append(f"the loop is greedy, without the model's own {', '.join(own)}")

    described = describe_module(task, replace(found, inputs=[prompt]))
    # The plan is part of a model's identity, so it has `chat` only where that applies.
    described.plan = {key: value for key, value in asdict(plan).items() if key != "chat"}
    (folder := out / "preprocessor").mkdir()
    own_files = model.replace(data=None)
    with suppress(InvalidError):  # its prompts are then token numbers
        described.preprocessing = preprocessors.find(own_files, described, "text", [], folder)
        if plan.frames:
            described.preprocessing = preprocessors.find(own_files, described, "audio", [], folder)
            described.preprocessing.libraries.append("tokenizers")  # which spells out its answer
    assert model.generate
    texts = None if plan.frames else described.preprocessing
    if texts and model.generate.chat is not False and (chat := _chat_settings(repository)):
        texts.settings["chat"], described.plan["chat"] = chat, True
        texts.libraries.append("jinja2")
        described.notes.append("prompts are put in its chat template, unless `chat: false` is set")
    elif model.generate.chat:
        raise InvalidError("this model has no chat template", "generate", "chat")
    if texts and not model.data:
        _add_built_in_texts(described, plan, Tokenizing(folder, **texts.settings), out)
    if plan.frames:
        _add_sound(described, model, folder)
    return described


def _add_sound(described: Description, model: ModelSpec, folder: Path) -> None:
    """Tell how long a frame is, and add the waveform where the model's own extractor makes one."""
    if not (described.preprocessing and described.preprocessing.takes == "audio"):
        if model.data:
            raise InvalidError("the model lacks its tokenizer or its feature extractor", "data")
        return
    extractor = library("transformers").AutoFeatureExtractor.from_pretrained(folder)
    if data := model.data:
        described.plan["frame_seconds"] = extractor.hop_length / extractor.sampling_rate
        if isinstance(data.preprocessor, tuple) or data.file.suffix.lower() == ".npz":
            return
    batch, _, frames = described.inputs[0].shape or []
    shape = [batch, frames, extractor.hop_length]
    described.inputs.append(DeclaredInput(name=WAVEFORM, dtype="float32", shape=shape))


def _chat_settings(repository: Repository) -> dict[str, Any] | None:
    """Return the arguments of the model's ChatTemplate, if it has one."""
    repository.any_of(["chat_template.jinja"])
    tokenizer = preprocessors.own_tokenizer(repository)
    if not tokenizer.chat_template:
        return None
    messages = [{"role": "user", "content": prompts.STORY_REQUEST}]
    variables = {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)}
    try:
        source = tokenizer.get_chat_template()
        ours = ChatTemplate(source, variables, []).prompt(messages)
        theirs = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        if ours != theirs:
            raise ValueError("it needs more of transformers than a deployment has")
    except Exception as error:  # a template is a program, and can fail in any way
        problem = f"cannot apply the model's chat template: {one_line(error)}"
        raise InvalidError(f"{problem}; set `chat: false`", "generate") from error
    markers = [token for token in tokenizer.get_added_vocab() if token.strip() and token in ours]
    return {"source": source, "variables": variables, "markers": sorted(markers)}


def _add_built_in_texts(
    described: Description, plan: GenerationPlan, tokenize: Tokenizing, out: Path
) -> None:
    def ids(text: str) -> list[int]:
        return list(tokenize(text)["input_ids"])

    as_written = (lambda text: tokenize.as_written(text).ids) if tokenize.chat else ids
    prompts.fill_with_a_story(described.inputs[0], as_written, tokenize.chat)
    if prompts.write_prompts(out / "prompts.jsonl", plan, ids):
        described.samples = Path("prompts.jsonl")


def _check_able(architecture: Any, config: Any) -> None:
    name, parameters = architecture.__name__, inspect.signature(architecture.forward).parameters
    if not architecture.can_generate():
        raise InvalidError(f"{name} does not generate; leave out `generate`", "generate")
    if not {"past_key_values", "cache"} & parameters.keys():
        raise InvalidError(f"{name} has no key-value cache, which `generate` needs", "generate")
    if architecture.main_input_name != "input_ids" and config.model_type != "whisper":
        raise InvalidError(
            f"{name} generates from neither tokens nor Whisper's features", "generate"
        )


def _prompt(model: ModelSpec, config: Any) -> DeclaredInput:
    assert model.generate
    if config.model_type == "whisper":
        if model.generate.prompt_tokens:
            raise InvalidError("this model's prompt is a sound", "generate", "prompt_tokens")
        frames = "frames" if model.data else 2 * config.max_source_positions
        shape = ["batch", config.num_mel_bins, frames]
        return DeclaredInput(name="input_features", dtype="float32", shape=shape, fill="normal")
    usual = prompts.usual_prompt_tokens(_context(config))
    length = "sequence_length" if model.data else (model.generate.prompt_tokens or [usual])[0]
    words = config.get_text_config().vocab_size
    return DeclaredInput(
        name="input_ids", dtype="int64", shape=["batch", length], index_bound=words
    )


def _context(config: Any) -> int | None:
    names = ("max_target_positions", "max_position_embeddings", "n_positions")
    return next(filter(None, (getattr(config.get_text_config(), n, None) for n in names)), None)


def _plan(model: ModelSpec, config: Any, rules: Any) -> GenerationPlan:
    assert model.generate
    exact, listens = model.generate.new_tokens, config.model_type == "whisper"
    end = [] if rules.eos_token_id is None else listed(rules.eos_token_id)
    prefix, context = _prefix(config, rules, model.generate), _context(config)
    room = context - len(prefix) if context else prompts.NEW_TOKENS
    if exact and prefix and context and exact[0] > room:
        problem = f"this model's context length leaves room for {room:,} new tokens"
        raise InvalidError(problem, "generate", "new_tokens")
    bad_words = [words[0] for words in rules.bad_words_ids or [] if len(words) == 1]
    return GenerationPlan(
        new_tokens=exact[0]
        if exact
        else room
        if listens
        else min(prompts.NEW_TOKENS, max(1, room // 2)),
        context=context,
        end=end,
        stop=[] if exact else end,
        banned=[*(rules.suppress_tokens or []), *bad_words],
        banned_first=list(rules.begin_suppress_tokens or []),
        prefix=prefix,
        frames=2 * config.max_source_positions if listens else None,
    )


def _prefix(config: Any, rules: Any, asked: GenerateSpec) -> list[list[int]]:
    languages = getattr(rules, "is_multilingual", True) and getattr(rules, "lang_to_id", None)
    if (asked.language or asked.task) and not languages:
        raise InvalidError("only a multilingual Whisper takes a `language` or a `task`", "generate")
    if not config.is_encoder_decoder:
        return []
    start = rules.decoder_start_token_id
    prefix = [[rules.bos_token_id if start is None else start], [rules.forced_bos_token_id]]
    if languages:
        # Older models keep their language and task as the tokens that are forced at 1 and 2.
        forced = dict(
            getattr(rules, "forced_decoder_ids", None)
            or getattr(config, "forced_decoder_ids", None)
            or []
        )
        language = asked.language or getattr(rules, "language", None)
        task = asked.task or getattr(rules, "task", None)
        saved = (
            [forced[1]]
            if forced.get(1) in languages.values() and not task
            else sorted(languages.values())
        )
        prefix.append([_language_token(language, languages)] if language else saved)
        tasks = rules.task_to_id
        prefix.append(
            [
                forced[2]
                if forced.get(2) in tasks.values() and not (task or language)
                else tasks[task or "transcribe"]
            ]
        )
    prefix.append([getattr(rules, "no_timestamps_token_id", None)])
    return [allowed for allowed in prefix if allowed != [None]]


def _language_token(language: str, tokens: dict[str, int]) -> int:
    """A language is given by its name or its code, as in "german", "de" or "<|de|>"."""
    codes = library("transformers.models.whisper.tokenization_whisper").TO_LANGUAGE_CODE
    name = language.lower().strip("<|>")
    if (token := f"<|{codes.get(name, name)}|>") not in tokens:
        known = [name for name, code in codes.items() if f"<|{code}|>" in tokens]
        raise InvalidError(
            f"unknown language '{language}'; {suggest(name, known)}", "generate", "language"
        )
    return tokens[token]
