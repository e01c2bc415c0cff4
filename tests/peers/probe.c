/* Times one of an MPI's float32 collectives, in the way that `dpucoll perf` times ours.
 *
 *   probe COLLECTIVE BYTES ITERATIONS library|heap STEPS [blocking]
 *
 * BYTES is the larger buffer's size. "library" takes buffers from MPI_Alloc_mem. It prints medians
 * of the slowest rank as JSON; docs/performance.md defines them. Every result is checked. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { WARM_UP = 3, PERIOD = 1021 };
enum { ALLREDUCE, ALLGATHER, REDUCE_SCATTER, BROADCAST, ALLTOALL, COLLECTIVES };
static const char *const NAMES[] = {"allreduce", "allgather", "reduce-scatter", "broadcast",
                                    "alltoall"};

static int collective, is_blocking, rank, ranks, iterations, round_number;
static size_t block, inputs, outputs;
static float *input, *output;

struct times {
  double wall_us, cpu_us;
};

static double now_us(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static float element(int owner, size_t index) {
  return (float)((index + round_number) % PERIOD + owner);
}

static float expected(size_t index) {
  int of_ranks = ranks * (ranks - 1) / 2;
  switch (collective) {
  case ALLREDUCE: return element(0, index) * ranks + of_ranks;
  case ALLGATHER: return element(index / block, index % block);
  case REDUCE_SCATTER: return element(0, rank * block + index) * ranks + of_ranks;
  case BROADCAST: return element(0, index);
  default: return element(index / block, rank * block + index % block);
  }
}

#define START(blocking, posting, ...) \
  (is_blocking ? blocking(__VA_ARGS__, MPI_COMM_WORLD) : posting(__VA_ARGS__, MPI_COMM_WORLD, request))

static int start(MPI_Request *request) {
  int n = (int)block;
  switch (collective) {
  case ALLREDUCE: return START(MPI_Allreduce, MPI_Iallreduce, input, output, n, MPI_FLOAT, MPI_SUM);
  case ALLGATHER:
    return START(MPI_Allgather, MPI_Iallgather, input, n, MPI_FLOAT, output, n, MPI_FLOAT);
  case REDUCE_SCATTER:
    return START(MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, input, output, n, MPI_FLOAT,
                 MPI_SUM);
  case BROADCAST: return START(MPI_Bcast, MPI_Ibcast, rank ? output : input, n, MPI_FLOAT, 0);
  default: return START(MPI_Alltoall, MPI_Ialltoall, input, n, MPI_FLOAT, output, n, MPI_FLOAT);
  }
}

static void compute(uint64_t steps) {
  static volatile uint64_t kept = 1;
  uint64_t x = kept;
  while (steps--) x = (x ^ x >> 29) * 0x9e3779b97f4a7c15;
  kept = x;
}

/* Sleeping does not count as time; computing does. */
static struct times once(double sleep_us, uint64_t steps) {
  round_number++;
  for (size_t i = 0; i < inputs; i++) input[i] = element(rank, i);
  MPI_Barrier(MPI_COMM_WORLD);

  MPI_Request request;
  double cpu = now_us(CLOCK_PROCESS_CPUTIME_ID), wall = now_us(CLOCK_MONOTONIC);
  start(&request);
  if (sleep_us > 0) {
    long ns = (long)(sleep_us * 1e3);
    wall -= now_us(CLOCK_MONOTONIC);
    nanosleep(&(struct timespec){ns / 1000000000, ns % 1000000000}, NULL);
    wall += now_us(CLOCK_MONOTONIC);
  }
  compute(steps);
  if (!is_blocking) MPI_Wait(&request, MPI_STATUS_IGNORE);
  wall = now_us(CLOCK_MONOTONIC) - wall;
  cpu = now_us(CLOCK_PROCESS_CPUTIME_ID) - cpu;

  /* Ranks that finish early stay off the cores until the others have. */
  MPI_Barrier(MPI_COMM_WORLD);
  for (size_t i = 0; i < outputs; i++) {
    if (output[i] != expected(i)) {
      fprintf(stderr, "rank %d: element %zu is wrong\n", rank, i);
      MPI_Abort(MPI_COMM_WORLD, 1);
    }
  }
  return (struct times){wall, cpu};
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static struct times medians(int n, double sleep_us, uint64_t steps) {
  double *wall = calloc(2 * n, sizeof *wall), *cpu = wall + n;
  for (int i = 0; i < n; i++) {
    struct times times = once(sleep_us, steps);
    wall[i] = times.wall_us, cpu[i] = times.cpu_us;
  }
  MPI_Allreduce(MPI_IN_PLACE, wall, 2 * n, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  qsort(wall, n, sizeof *wall, ascending);
  qsort(cpu, n, sizeof *cpu, ascending);
  struct times middle = {wall[n / 2], cpu[n / 2]};
  free(wall);
  return middle;
}

static float *allocate(size_t count, const char *memory) {
  void *start;
  MPI_Info named;
  MPI_Info_create(&named), MPI_Info_set(named, "dpucoll_memory", "library");
  if (strcmp(memory, "heap")) MPI_Alloc_mem(4 * count + 4, named, &start);
  else start = malloc(4 * count + 4);
  return memset(start, 0xff, 4 * count);
}

int main(int argc, char **argv) {
  while (argc > 5 && collective < COLLECTIVES && strcmp(argv[1], NAMES[collective])) collective++;
  if (argc <= 5 || collective == COLLECTIVES) {
    fputs("usage: probe COLLECTIVE BYTES ITERATIONS library|heap STEPS [blocking]\n", stderr);
    return 2;
  }
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  size_t whole = strtoull(argv[2], NULL, 10) / 4;
  uint64_t steps = strtoull(argv[5], NULL, 10);
  iterations = atoi(argv[3]), is_blocking = argc > 6;
  block = collective == ALLREDUCE || collective == BROADCAST ? whole : whole / ranks;
  inputs = collective == ALLGATHER ? block : collective == BROADCAST && rank ? 0 : whole;
  outputs = collective == REDUCE_SCATTER ? block : collective == BROADCAST && !rank ? 0 : whole;
  input = allocate(inputs, argv[4]), output = allocate(outputs, argv[4]);

  medians(WARM_UP, 0, 0);
  struct times alone = medians(iterations, 0, 0);
  double exposed = is_blocking ? alone.wall_us : medians(iterations, alone.wall_us, 0).wall_us;
  double total = steps ? medians(iterations, 0, steps).wall_us : alone.wall_us;
  double computing = -now_us(CLOCK_MONOTONIC);
  compute(steps);
  computing += now_us(CLOCK_MONOTONIC);
  if (rank == 0)
    printf("{\"time_us\": %.3f, \"host_cpu_us\": %.3f, \"overlap_pct\": %.1f, \"total_us\": %.3f, "
           "\"compute_us\": %.3f}\n",
           alone.wall_us, alone.cpu_us, exposed < alone.wall_us ? 100 - 100 * exposed / alone.wall_us : 0,
           total, computing);
  return MPI_Finalize();
}
