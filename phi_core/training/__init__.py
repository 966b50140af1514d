"""Training a PHi layer inside a frozen model."""
