"""What a result is handed on as: the HTML page, the model card, the verdict and trackers."""
