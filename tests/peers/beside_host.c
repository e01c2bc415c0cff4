/* Under the layer, on two ranks: times each collective through the layer and straight on the host MPI, in turns,
 * so that both meet the same noise. It checks that they give the same bytes, and prints the medians as JSON. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
enum { MOST_BYTES = 256 << 20, MOST_TURNS = 41, CALLS = 17 };
static const char *const NAMES[CALLS] = {"Allreduce", "Reduce", "Scan", "Exscan", "Reduce_scatter_block", "Reduce_scatter",
  "Bcast", "Allgather", "Alltoall", "Gather", "Scatter", "Allgatherv", "Gatherv", "Scatterv", "Alltoallv", "Alltoallw", "Barrier"};

/* A call's functions, as the layer or the host MPI defines them. */
struct way {
  int (*start)(), (*wait)();
  int is_blocking;
};

static int rank;
static float *in, *out;

static void call(int index, struct way way, int n) {
  int half = (n + 1) / 2, halves[] = {half, half}, places[] = {0, half}, offsets[] = {0, 4 * half};
  MPI_Datatype F = MPI_FLOAT, types[] = {F, F};
  MPI_Request request;
#define GO(...) way.start(__VA_ARGS__, WORLD, &request); break
  switch (index) {
  case 0: case 2: case 3: GO(in, out, n, F, MPI_SUM);
  case 1: GO(in, out, n, F, MPI_SUM, 0);
  case 4: GO(in, out, half, F, MPI_SUM);
  case 5: GO(in, out, halves, F, MPI_SUM);
  case 6: GO(rank ? out : in, n, F, 0);
  case 7: case 8: GO(in, half, F, out, half, F);
  case 9: case 10: GO(in, half, F, out, half, F, 0);
  case 11: GO(in, half, F, out, halves, places, F);
  case 12: GO(in, half, F, out, halves, places, F, 0);
  case 13: GO(in, halves, places, F, out, half, F, 0);
  case 14: GO(in, halves, places, F, out, halves, places, F);
  case 15: GO(in, halves, offsets, types, out, halves, offsets, types);
  default: way.start(WORLD, &request);
  }
  if (!way.is_blocking) way.wait(&request, MPI_STATUS_IGNORE);
}

static double digest(int n) {
  double sum = 0;
  for (int i = 0; i < n; i++) sum += out[i] * (i % 13 + 1);
  return sum;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void race(const char *name, int index, struct way ways[2], int bytes) {
  int n = bytes / 4, repeats = bytes <= 4096 ? 20 : 1, turns = bytes <= 2 << 20 ? MOST_TURNS : bytes < MOST_BYTES ? 15 : 3;
  double times[2][MOST_TURNS], digests[2];
  for (int way = 0; way < 2; way++) {
    memset(out, 0, bytes);
    call(index, ways[way], n);
    digests[way] = digest(n);
  }
  assert(digests[0] == digests[1] || (index == 3 && !rank));
  for (int step = 0; step < 2 * turns; step++) {
    int way = (step + step / 2) % 2;
    MPI_Barrier(WORLD);
    double since = MPI_Wtime();
    for (int i = 0; i < repeats; i++) call(index, ways[way], n);
    times[way][step / 2] = 1e6 * (MPI_Wtime() - since) / repeats;
  }
  for (int way = 0; way < 2; way++) {
    MPI_Allreduce(MPI_IN_PLACE, times[way], turns, MPI_DOUBLE, MPI_MAX, WORLD);
    qsort(times[way], turns, sizeof(double), ascending);
  }
  if (!rank)
    printf("{\"call\": \"%s\", \"bytes\": %d, \"layer_us\": %.3f, \"host_us\": %.3f}\n", name, bytes,
           times[0][turns / 2], times[1][turns / 2]);
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(WORLD, &rank);
  in = malloc(MOST_BYTES), out = malloc(MOST_BYTES);
  for (int i = 0; i < MOST_BYTES / 4; i++) in[i] = i % 1021 + rank;
  /* The layer stands in front of dlsym too. */
  void *(*lookup)(void *, const char *) = dlsym(dlopen("libc.so.6", RTLD_LAZY), "dlsym");
  Dl_info host;
  assert(dladdr(PMPI_Comm_rank, &host));
  void *scopes[] = {RTLD_DEFAULT, dlopen(host.dli_fname, RTLD_LAZY)};
  for (int index = 0; index < 2 * CALLS; index++) {
    const char *base = NAMES[index / 2];
    char name[40];
    sprintf(name, index % 2 ? "MPI_I%c%s" : "MPI_%c%s", base[0] | (index % 2) << 5, base + 1);
    struct way ways[2];
    for (int way = 0; way < 2; way++)
      ways[way] = (struct way){lookup(scopes[way], name), lookup(scopes[way], "MPI_Wait"), index % 2 == 0};
    assert(ways[0].start != ways[1].start);
    for (long bytes = 8; bytes <= (index / 2 == CALLS - 1 ? 8 : MOST_BYTES); bytes *= bytes == 16 << 20 ? 16 : 8)
      race(name, index / 2, ways, bytes);
  }
  return MPI_Finalize();
}
