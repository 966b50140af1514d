"""Linear probes of hidden states, and the effect of adding their predictions to the prompt."""
