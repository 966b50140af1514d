"""The PHi layer: posterior, decoder and autoregressive prior."""
