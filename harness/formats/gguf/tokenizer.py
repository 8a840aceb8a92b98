"""Use the tokenizer inside a GGUF file. A deployment script holds a copy of this code."""

from pathlib import Path
from typing import Any

import llama_cpp

from harness.data.chats import ChatTemplate


class GgufTokenizer:
    def __init__(self, file: Path, chat: bool) -> None:
        """With `chat`, a prompt is put into the file's chat template, if it has one."""
        self._llama = llama_cpp.Llama(str(file), vocab_only=True, verbose=False)
        self.words, self.chat = int(self._llama.n_vocab()), None
        vocabulary = llama_cpp.llama_model_get_vocab(self._llama.model)
        every = range(self.words)
        self.end = [token for token in every if llama_cpp.llama_vocab_is_eog(vocabulary, token)]
        if chat and (source := self._llama.metadata.get("tokenizer.chat_template")):
            ends = {"bos_token": self._llama.token_bos(), "eos_token": self._llama.token_eos()}
            variables = {name: self._spelt(token) for name, token in ends.items() if token >= 0}
            example = self.encode(ChatTemplate(source, variables, []).prompt("Hello"), False)
            own = (
                token for token in example if llama_cpp.llama_vocab_is_control(vocabulary, token)
            )
            self.chat = ChatTemplate(source, variables, sorted(set(map(self._spelt, own))))

    def __call__(self, text: Any) -> dict[str, list[int]]:
        prompt = self.chat.prompt(text) if self.chat else text
        return {"input_ids": self.encode(prompt, add_special_tokens=not self.chat)}

    def as_prompt(self, text: str) -> list[int]:
        return self.encode(text, add_special_tokens=True)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._llama.tokenize(text.encode(), add_special_tokens, special=True))

    def decode(self, tokens: list[int]) -> str:
        return str(self._llama.detokenize(tokens).decode(errors="replace"))

    def _spelt(self, token: int) -> str:
        return str(self._llama.detokenize([token], special=True).decode(errors="replace"))
