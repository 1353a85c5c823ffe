"""The drafter: its layers, one file for each variant, its config and its export.

The words of this package:

- A *tap* is a layer of the target whose output hidden states the drafter reads. Those hidden
  states, concatenated and projected, are the *context* that every drafter layer attends to.
- A *block* is `block_size` consecutive *slots*, which the drafter fills in with one forward pass.
  Slot 0 holds the *anchor*, the last token that is known. The others hold the mask token.
- `draft_len` is the number of slots that predict a token: `block_size - 1`, or `block_size` if the
  anchor's slot predicts too.
- The *teacher* distribution is what a slot is trained to predict: the target's likeliest tokens, or
  just the sample's own token.
"""
