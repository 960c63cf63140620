"""What is not on a block's path: records of models and engines, hit counters, checks and maintenance."""
