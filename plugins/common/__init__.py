"""What every host plugin can use. It needs torch, but no engine."""
