"""The decoding engine: scheduler, KV cache, model runner, sampler and speculative decoding."""
