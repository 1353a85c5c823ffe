"""A request to an engine, which also collects the result."""

from dataclasses import dataclass, field

from asyncdflash.data.chat.loops import LOOP_CHECK_TOKENS, is_stuck


@dataclass(eq=False)
class Request:
    """One prompt, and the reply that has been generated for it so far, both as token ids.

    Requests compare by identity, so that they can be the keys of a dict.
    """

    prompt: list[int]
    max_tokens: int  # The most tokens that the reply may have.
    end_ids: tuple[int, ...] = ()
    seed: int = 0
    # While this is set, an engine keeps the finished request's cache for one that `follows` it.
    keeps_cache: bool = False
    # Whether the reply ends early if it is stuck in a loop.
    stops_at_loop: bool = False
    # A finished request whose tokens this one's prompt begins with, or nearly so.
    follows: "Request | None" = field(default=None, repr=False)
    # When its conversation came to the engine. Earlier ones run first, and are preempted last.
    arrival: int = 0
    reply: list[int] = field(default_factory=list)
    # How many tokens each step added to the reply.
    tokens_per_step: list[int] = field(default_factory=list)
    done: bool = False

    def __len__(self) -> int:
        return len(self.prompt) + len(self.reply)

    def append_tokens(self, tokens: list[int]) -> bool:
        """Append one step's tokens to the reply, and return whether the request is finished.

        Tokens after an end token, or beyond the reply's maximum length, are dropped.
        """
        length_before = len(self.reply)
        for token in tokens:
            self.reply.append(token)
            length = len(self.reply)
            is_checked = self.stops_at_loop and length % LOOP_CHECK_TOKENS == 0
            is_looping = is_checked and is_stuck(self.reply, self.prompt)
            if token in self.end_ids or length >= self.max_tokens or is_looping:
                self.done = True
                break
        self.tokens_per_step.append(len(self.reply) - length_before)
        return self.done
