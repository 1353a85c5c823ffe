"""Step 5: prepared data and regenerated replies on disk."""
