"""The decoding engine: scheduler, KV cache, model runner, sampler and speculative decoding.

The design is vLLM's, and so are most names. These differ:

- A *page* is a block of the KV cache, and a sequence's `block_table` lists its pages. A *block*
  alone always means the slots that the drafter fills in at once.
- A running sequence has a *sequence index*: its row in the block table, in the token buffer and in
  the recurrent states. Index 0 and page 0 belong to no sequence, and absorb a batch's padding.
- A batch is made of *chunks*, each `query_len` consecutive tokens of one sequence. In a decode step
  each sequence is one chunk. In prefill, a prompt is cut into many.
"""
