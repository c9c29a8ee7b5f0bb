"""LoRA adapters: reading GGUF's and PEFT's, loading their matrices, and adding their products."""
