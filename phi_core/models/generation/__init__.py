"""Generate completions of prompts that share a prefix."""
