"""The simulated card. Its rates are what good kernels reach on an H100 SXM, per second."""

NAME = "NVIDIA H100 80GB HBM3"
MEMORY_BYTES = 80 << 30
PEAK_FLOPS = 989e12  # the data sheet's, against which MFU is stated
HALF_FLOPS = 750e12
FLOAT8_FLOPS = 2 * HALF_FLOPS  # as in the data sheet
FP32_FLOPS = 50e12
ATTENTION_FLOPS = 250e12
BYTES_PER_S = 2.7e12
SHORTEST_KERNEL_S = 2e-6
