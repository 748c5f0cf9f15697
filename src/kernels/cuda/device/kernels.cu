// All kernels. build.rs compiles this file once for each number format.

#include "attention.cuh"
#include "conv.cuh"
#include "conv_hopper.cuh"
#include "flat.cuh"
#include "norm.cuh"
#include "weight_gradient.cuh"
