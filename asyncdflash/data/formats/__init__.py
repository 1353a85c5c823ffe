"""Step 2: records to conversations."""
