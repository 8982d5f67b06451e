"""Holds systrace against PyTorch's own figures on a real accelerator."""
