"""LoRA: which weights get adapters, the layers that apply them, and peft's folders."""
