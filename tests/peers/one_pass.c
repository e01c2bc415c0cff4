/* The limit on one node: two threads read every input once and write every output once.
 *
 *   one_pass BYTES ITERATIONS
 *
 * It sums two ranks' float32 buffers, which each thread has just filled as a rank would. It prints the
 * median time of whichever is faster, ordinary or streaming stores. */
#define _GNU_SOURCE
#include <immintrin.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

static float *inputs[2], *outputs[2];
static size_t count;
static int iterations;
static double *times;

static void meet(void) {
  static atomic_int arrivals;
  int all = (atomic_fetch_add(&arrivals, 1) / 2 + 1) * 2;
  while (atomic_load(&arrivals) < all) _mm_pause();
}

static double now_us(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static void *work(void *thread) {
  size_t own = (size_t)thread;
  const float *a = inputs[0], *b = inputs[1];
  float *x = outputs[0], *y = outputs[1];
  for (int round = 0; round < 2 * iterations; round++) {
    for (size_t i = 0; i < count; i++) inputs[own][i] = round + own;
    meet();
    double start = now_us();
    for (size_t i = own * count / 2, end = i + count / 2; i < end; i += 8) {
      __m256 sum = _mm256_add_ps(_mm256_load_ps(a + i), _mm256_load_ps(b + i));
      if (round < iterations) _mm256_store_ps(x + i, sum), _mm256_store_ps(y + i, sum);
      else _mm256_stream_ps(x + i, sum), _mm256_stream_ps(y + i, sum);
    }
    meet();
    if (own == 0) times[round] = now_us() - start;
    for (size_t i = 0; i < count; i++)
      if (outputs[own][i] != 2 * round + 1) abort();
  }
  return NULL;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
  if (argc != 3) return 2;
  count = strtoull(argv[1], NULL, 10) / 64 * 16, iterations = atoi(argv[2]);
  times = calloc(2 * iterations, sizeof *times);
  for (int i = 0; i < 4; i++) {
    float *buffer = aligned_alloc(2 << 20, 4 * count + (2 << 20));
    madvise(buffer, 4 * count + (2 << 20), MADV_HUGEPAGE);
    (i < 2 ? inputs : outputs)[i % 2] = buffer;
  }
  pthread_t other;
  pthread_create(&other, NULL, work, (void *)1);
  work(0);
  qsort(times, iterations, sizeof *times, ascending);
  qsort(times + iterations, iterations, sizeof *times, ascending);
  double plain = times[iterations / 2], streaming = times[iterations + iterations / 2];
  printf("{\"time_us\": %.3f}\n", plain < streaming ? plain : streaming);
  return 0;
}
