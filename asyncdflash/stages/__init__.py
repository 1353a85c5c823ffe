"""The stages of a run: async code that hands work to executors."""
