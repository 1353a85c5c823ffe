"""Step 4: which conversations are held out for evaluation."""
