"""`bench`: launching real servers, putting them under load, and comparing their speeds."""
