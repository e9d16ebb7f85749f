// Lets clang-tidy 14 parse CUDA 13. Clang includes a header of this name, which CUDA no longer has, in every
// CUDA source; so it is also the place to declare the intrinsics that Clang lacks.
#pragma once

template <typename T>
__device__ T __ldcg(const T* address);

template <typename T>
__device__ T __ldcs(const T* address);

template <typename T>
__device__ void __stcg(T* address, T value);

template <typename T>
__device__ void __stcs(T* address, T value);

__device__ int __reduce_add_sync(unsigned lanes, int value);
