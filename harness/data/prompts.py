"""Provide the texts that a language model is given where the user has no data."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from harness.data.chats import ChatTemplate
from harness.matrix.axes import DeclaredInput
from harness.protocol.failures import InvalidError
from harness.protocol.job import GenerationPlan

PROMPT_TOKENS = NEW_TOKENS = 128  # by default
STORY_REQUEST = "Continue this story at length.\n\n"
Tokenize = Callable[[str], list[int]]


def usual_prompt_tokens(context: int | None) -> int:
    return min(PROMPT_TOKENS, (context or 2 * PROMPT_TOKENS) // 2)


def fill_with_a_story(prompt: DeclaredInput, tokenize: Tokenize, chat: ChatTemplate | None) -> None:
    """Time real text, since after random tokens every next one is a near tie.

    With a chat template, `tokenize` must add no special tokens of its own.
    """
    story = Path(__file__).with_name("story.txt").read_text(encoding="utf-8").strip()
    prompt.text = tokenize(story)
    if chat:
        before, _, after = chat.prompt(STORY_REQUEST + story).partition(story)
        prompt.around_text = tokenize(before), tokenize(after)


def write_prompts(file: Path, plan: GenerationPlan, tokenize: Tokenize) -> bool:
    """Write the built-in prompts that fit the model as a table. Return whether any does."""
    rows = []
    for line in Path(__file__).with_name("prompts.jsonl").read_text("utf-8").splitlines():
        with suppress(InvalidError):
            plan.check_prompt(len(tokenize(json.loads(line)["prompt"])))
            rows.append(f"{line}\n")
    file.write_text("".join(rows), encoding="utf-8")
    return bool(rows)
