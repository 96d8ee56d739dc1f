"""Ways to run one layer over time. The scan defines every result; kernels are faster ways to it."""
