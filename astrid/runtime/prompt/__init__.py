"""What the front ends' prompts share: completion, history and drafts."""
