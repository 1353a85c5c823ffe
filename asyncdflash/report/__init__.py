"""The forms in which a result is handed on: the HTML page, the model card, and trackers."""
