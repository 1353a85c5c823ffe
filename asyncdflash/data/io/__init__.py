"""Step 1: files and Hub datasets to records."""
