"""The three ways to say what `/rank` and `/generate` go on from: a prompt, a chat or a history."""

from typing import Annotated, Any

from ...engine.errors import InvalidRequest
from ...engine.params import AnyPrompt, History
from .body import expects
from .messages import ChatFields
from .search import TokenIds


class PromptOrHistory(ChatFields):
    prompt: Annotated[str | TokenIds, expects("text or a list of token ids")] | None = None
    """Text, or token ids used exactly as given."""
    history: Annotated[list[Any], expects("a list of item ids")] | None = None
    """A customer's item ids, oldest first, in place of a prompt."""
    skip_unknown: bool = False
    """Leave out the ids of history that the catalog lacks, and list them in unknown."""
    exclude_history: bool = False
    """Return none of the items of history."""

    def any_prompt(self) -> AnyPrompt:
        if [self.prompt, self.messages, self.history].count(None) != 2:
            raise InvalidRequest("Give one of prompt, messages and history.", "prompt")
        if self.history is None:
            return self.prompt_or_chat(self.prompt)
        self.refuse_chat_fields("a history")
        return History(self.history)
