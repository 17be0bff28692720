"""The float64 reference, its error bound, and fenced operands to check kernels on."""
