"""Images: decoding them, the target's processor, and where a job finds them."""
