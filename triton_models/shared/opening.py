"""Detects the language in the same request that transcribes, and so with the same encoder pass.

Neither vLLM nor TensorRT-LLM keeps an encoding from one request to the next. So the prefix stops at
<|startoftranscript|>, and a logits processor makes the model write the rest of it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple


class Opening(NamedTuple):
    """The likeliest of `languages`, then the tokens of `rest`, and then anything but the end."""

    languages: Sequence[int]
    rest: Sequence[int]
    end_of_text: int

    @property
    def tokens(self) -> int:
        return 1 + len(self.rest)

    def constrain(self, written: int, logits: Any) -> None:
        """Change the next token's logits, a vector, in place."""
        if written == self.tokens:
            logits[self.end_of_text] = -math.inf
        elif written < self.tokens:
            languages = list(self.languages)
            token_id = self.rest[written - 1] if written else languages[int(logits[languages].argmax())]
            logits[:] = -math.inf
            logits[token_id] = 0.0

    def begins(self, token_ids: Sequence[int]) -> bool:
        return list(token_ids[1 : self.tokens]) == list(self.rest) and token_ids[0] in self.languages
