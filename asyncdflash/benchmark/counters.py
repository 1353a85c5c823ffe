"""The Prometheus counters in which vLLM, SGLang and llama.cpp report their own drafting."""

import re
from collections import Counter
from typing import NamedTuple, Self

# A counter's line in Prometheus' text format, with or without labels.
_COUNTER_LINE = re.compile(
    r"^(?:vllm|llamacpp|sglang):(?P<name>\w+)_total(?:\{.*\})?[ \t]+(?P<value>[\d.e+]+)\s",
    re.MULTILINE,
)


def parse_counters(metrics_page: str) -> Counter[str]:
    """Return the counters on a server's /metrics page, each summed over its labels.

    A name has neither the runtime's prefix nor the suffix `_total`.
    """
    counters = Counter[str]()
    for line in _COUNTER_LINE.finditer(metrics_page + "\n"):
        counters[line["name"]] += round(float(line["value"]))
    return counters


class DraftCounts(NamedTuple):
    """A server's own count of its speculative decoding, over some period.

    Attributes:
        verifications: The drafts that the target verified.
        accepted: The draft tokens that it accepted.
        proposed: The draft tokens that it was offered, or 0 if the server does not say.
    """

    verifications: int
    accepted: int
    proposed: int = 0

    @classmethod
    def from_counters(cls, counters: Counter[str]) -> Self:
        """Read the counts from SGLang's counters, or else from those of vLLM and llama.cpp."""
        if verifications := counters["spec_verify_calls"]:
            # SGLang counts only generated tokens. The target itself gives a reply's first token,
            # and one token in each verification, so the rest are accepted draft tokens.
            accepted = counters["generation_tokens"] - counters["num_requests"] - verifications
            return cls(verifications, accepted=max(0, accepted))
        return cls(
            verifications=counters["spec_decode_num_drafts"],
            accepted=counters["spec_decode_num_accepted_tokens"],
            proposed=counters["spec_decode_num_draft_tokens"],
        )

    @property
    def acceptance_length(self) -> float | None:
        """The mean tokens gained per verification, with the target's own, or None if no drafts."""
        return 1 + self.accepted / self.verifications if self.verifications else None
