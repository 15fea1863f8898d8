"""The maths of GRPO: advantages, losses and the learning rate."""
