"""Step 3: conversations to tokens."""
