"""What a model is told beyond the conversation."""
