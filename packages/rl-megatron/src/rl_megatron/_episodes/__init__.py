"""From prompts to a step's samples, and to held-out scores."""
