"""The part of the package with no compiled code, which runs under any version of PyTorch."""
