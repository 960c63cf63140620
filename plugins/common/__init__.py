"""What every engine's plugin can use. It needs torch, but no engine."""
