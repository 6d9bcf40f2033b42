"""The compiler's own representation: a few primitives over strided views of tensors."""
