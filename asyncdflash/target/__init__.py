"""The frozen target: loading it, identifying it, and reading its hidden states."""
