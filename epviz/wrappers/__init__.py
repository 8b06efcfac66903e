"""`capture` for any training loop: wrappers that write down what passes through an env."""
