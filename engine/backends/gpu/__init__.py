"""The back end for CUDA and XPU. Only device.py knows one from the other."""
