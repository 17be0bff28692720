"""`kgen.Kernel`: a user's own CUDA template, with kgen's search, checks, cache and lookup."""
