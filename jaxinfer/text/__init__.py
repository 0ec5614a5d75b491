"""Text in and out: tokenizer, chat template, incremental decoding and stop strings."""
