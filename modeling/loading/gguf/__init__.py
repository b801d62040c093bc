"""Reads llama.cpp's GGUF files."""
