"""Describe a GGUF file: what it stores, and how it generates if it has no `reference`."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import gguf
from jinja2 import TemplateError

from harness import digests
from harness.build.requests import Describe, Description
from harness.data import prompts
from harness.formats.gguf import files
from harness.formats.gguf.tokenizer import GgufTokenizer
from harness.formats.inspection import check_present
from harness.matrix.axes import DeclaredInput
from harness.protocol.failures import InvalidError, UnsupportedError, one_line
from harness.protocol.job import GenerationPlan


def describe(task: Describe, out: Path) -> Description:
    path, asked = task.model.file, task.model.generate
    assert asked
    reader = _read(path)
    try:
        tokenizer = GgufTokenizer(path, asked.chat is not False and not task.model.reference)
    except ValueError as error:
        raise UnsupportedError(f"llama.cpp cannot load {path.name}: {one_line(error)}") from error
    except TemplateError as error:
        problem = f"cannot apply the file's chat template: {one_line(error)}"
        raise InvalidError(f"{problem}; set `chat: false`", "generate") from error
    if asked.chat and not (tokenizer.chat or task.model.reference):
        raise InvalidError("this model has no chat template", "generate", "chat")
    context = _value(reader, f"{_value(reader, 'general.architecture')}.context_length")
    usual = prompts.usual_prompt_tokens(context)
    plan = GenerationPlan(
        new_tokens=(asked.new_tokens or [usual])[0],
        context=context,
        end=tokenizer.end,
        stop=[] if asked.new_tokens else tokenizer.end,
        chat=bool(tokenizer.chat),
    )
    plan.check_prompt(length := (asked.prompt_tokens or [usual])[0], "generate")
    prompt = DeclaredInput(
        name="input_ids", dtype="int64", shape=["batch", length], index_bound=tokenizer.words
    )
    encode = partial(tokenizer.encode, add_special_tokens=False)
    prompts.fill_with_a_story(prompt, encode, tokenizer.chat)
    if not tokenizer.chat:
        prompt.around_text = tokenizer("")["input_ids"], []  # the token that starts a text, if any
    content = digests.of_files([path])
    return Description(
        inputs=[prompt],
        precision=files.precision(reader),
        content=content,
        identity=content,
        weights=path.name,
        size_bytes=files.weight_bytes(reader),
        weight_count=files.weight_count(reader),
        files=[path],
        plan=asdict(plan),
        own_tokenizer="harness.formats.gguf.tokenizer:GgufTokenizer",
        notes=[files.types_note(reader)],
    )


def _read(path: Path) -> Any:
    check_present(path, "gguf")
    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError) as error:
        raise InvalidError(f"{path.name} is not a GGUF file, or is cut short", "gguf") from error
    if (_value(reader, "split.count") or 1) > 1:
        problem = f"{path.name} is one part of several; join them with `llama-gguf-split --merge`"
        raise InvalidError(problem, "gguf")
    if not (reader.tensors and _value(reader, "tokenizer.ggml.model")):
        raise InvalidError(f"{path.name} holds no language model with its tokenizer", "gguf")
    return reader


def _value(reader: Any, key: str) -> Any:
    field = reader.get_field(key)
    return field.contents() if field else None
