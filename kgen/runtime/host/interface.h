#pragma once
// What emulated kernels call. It includes no standard header, since each would slow every kernel's build.
struct uint3 { unsigned x, y, z; };

namespace emulator {
using Word = unsigned;
using Wide = unsigned long long;
enum class Type { F16, BF16, TF32 };

// A kernel, and the library that holds its constants.
struct Entry {
  void (*call)(void** arguments);
  int parameters, sizes_bytes;
  const char *library_start, *statics_start, *library_end;  // static shared memory lies between the last two
};

[[noreturn]] void fault(const char* format, ...);

// Threads
int lane();
void sync_block(int id, int threads);  // 0 threads: all that have not exited
int count_block(bool predicate);
void sync_warp(Word mask);
Wide shuffle(Word mask, Wide value, int source_lane);
Word ballot(Word mask, bool predicate);
void await_previous_launch();

// Memory
unsigned char* shared_memory();
Word shared_address(const void* p);
void check_global(const void* p, long bytes, int alignment, bool write);

// Asynchronous copies
void copy_async(void* to, const void* from, int bytes, int valid_bytes);
void copy_commit();
void copy_wait(int pending);
void fence_async_proxy();
void barrier_init(void* barrier, int arrivals);
void barrier_arrive(void* barrier);
void barrier_track_copies(void* barrier);
void barrier_wait(void* barrier, int parity);
void bulk_load(void* to, const void* from, int bytes, void* barrier);
void bulk_store(void* to, const void* from, int bytes);
void bulk_commit();
void bulk_wait(int pending);

// Numbers and tensor cores
float from_f16(unsigned short bits);
unsigned short to_f16(float value);
unsigned short to_bf16(float value);
void load_matrices(Word* words, const void* row, int count, bool transpose);
void mma(Type type, float* d, const Word* a, Word b0, Word b1);
void wgmma(Type type, int columns, float* d, const Word* a_words, Wide a, Wide b, bool b_transposed, bool accumulate);
void wgmma_commit();
void wgmma_wait(int pending);
}  // namespace emulator

extern uint3 threadIdx, blockIdx, blockDim, gridDim;
