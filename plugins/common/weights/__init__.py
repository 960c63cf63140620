"""What identifies a model's weights: its files, and what is in memory."""
