#pragma once
// CUDA's transcendental functions, for g++.
