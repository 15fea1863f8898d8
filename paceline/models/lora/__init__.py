"""LoRA: which weights get adapters, the layers that apply them, and how they are saved."""
