/* beside_host BYTES[,BYTES…] kept|fresh|many [CALL,…], under the layer: times each collective through the layer and
 * straight on the host MPI, in turns, so that both meet the same noise. It checks that they give the same bytes.
 *
 * A step writes the whole input, makes the call and reads the whole result, and a call's cost is that less a step with
 * no call. With "many" it takes 40 pairs in turn. With "fresh" each step allocates its buffers, and counts whole, since
 * its page faults vary by more than a call costs. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
enum { MOST_TURNS = 15, CALLS = 17, MANY = 40, MOST_RANKS = 256, TURN_BYTES = 4 << 20 };
static const char *const NAMES[CALLS] = {"Allreduce", "Reduce", "Scan", "Exscan", "Reduce_scatter_block", "Reduce_scatter",
  "Bcast", "Allgather", "Alltoall", "Gather", "Scatter", "Allgatherv", "Gatherv", "Scatterv", "Alltoallv", "Alltoallw", "Barrier"};

/* A call's functions, as the layer or the host MPI defines them. */
struct way {
  int (*start)(), (*wait)();
  int is_blocking;
};

static int rank, ranks, pairs = 1, is_fresh;

static void call(int index, struct way way, float *in, float *out, int n, int root) {
  static int counts[MOST_RANKS], places[MOST_RANKS], offsets[MOST_RANKS], listed = -1;
  static MPI_Datatype types[MOST_RANKS];
  int each = n / ranks;
  MPI_Datatype F = MPI_FLOAT;
  MPI_Request request;
  for (int i = 0; listed != n && i < ranks; i++) counts[i] = each, places[i] = i * each, offsets[i] = 4 * i * each, types[i] = F;
  listed = n;
#define GO(...) way.start(__VA_ARGS__, WORLD, &request); break
  switch (index) {
  case 0: case 2: case 3: GO(in, out, n, F, MPI_SUM);
  case 1: GO(in, out, n, F, MPI_SUM, root);
  case 4: GO(in, out, each, F, MPI_SUM);
  case 5: GO(in, out, counts, F, MPI_SUM);
  case 6: GO(rank == root ? in : out, n, F, root);
  case 7: case 8: GO(in, each, F, out, each, F);
  case 9: case 10: GO(in, each, F, out, each, F, root);
  case 11: GO(in, each, F, out, counts, places, F);
  case 12: GO(in, each, F, out, counts, places, F, root);
  case 13: GO(in, counts, places, F, out, each, F, root);
  case 14: GO(in, counts, places, F, out, counts, places, F);
  case 15: GO(in, counts, offsets, types, out, counts, offsets, types);
  default: way.start(WORLD, &request);
  }
  if (!way.is_blocking) way.wait(&request, MPI_STATUS_IGNORE);
}

#define VECTORISED __attribute__((noinline, optimize("O3"), target_clones("avx2", "default")))

VECTORISED static void fill(float *values, int n, int first) {
  for (int i = 0; i < n; i++) values[i] = first + (i & 255);
}

VECTORISED static unsigned digest(const float *values, int n) {
  unsigned sum = 0;
  for (int i = 0; i < n; i++) sum += (int)values[i] ^ i;
  return sum;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void race(const char *name, int index, struct way ways[2], int bytes) {
  int n = (bytes / 4 + ranks - 1) / ranks * ranks, turns = bytes < TURN_BYTES && ranks < 4 ? MOST_TURNS : 5;
  int steps = 1 + TURN_BYTES / ranks / (bytes + 10000 * ranks), taken = 0;
  double times[3][MOST_TURNS];
  float *ins[MANY], *outs[MANY];
  unsigned digests[2];
  for (int i = 0; i < pairs; i++) fill(ins[i] = malloc(4 * n), n, rank), fill(outs[i] = malloc(4 * n), n, 0);
  for (int way = 0; way < 2; way++) {
    memset(outs[0], 0, 4 * n);
    call(index, ways[way], ins[0], outs[0], n, 0);
    digests[way] = digest(outs[0], n);
  }
  /* An MPI may use a part of an output that has no meaning. */
  assert(digests[0] == digests[1] || (index == 3 && !rank) || (index == 1 && rank));
  for (int turn = 0; turn < 3 * turns; turn++) {
    int way = (turn + turn / 3) % 3;
    MPI_Barrier(WORLD);
    double since = MPI_Wtime();
    for (int step = 0; step < steps; step++) {
      int pair = taken++ % pairs;
      if (is_fresh) free(ins[0]), free(outs[0]), ins[0] = malloc(4 * n), memset(outs[0] = malloc(4 * n), 1, 4 * n);
      fill(ins[pair], n, rank);
      if (way < 2) call(index, ways[way], ins[pair], outs[pair], n, (turn / 3 + step) % ranks);
      *(volatile unsigned *)digests = digest(outs[pair], n);
    }
    if (ranks > 2) MPI_Barrier(WORLD);
    times[way][turn / 3] = 1e6 * (MPI_Wtime() - since) / steps;
  }
  for (int way = 0; way < 3; way++) {
    MPI_Allreduce(MPI_IN_PLACE, times[way], turns, MPI_DOUBLE, MPI_MAX, WORLD);
    qsort(times[way], turns, sizeof(double), ascending);
  }
  double idle = is_fresh ? 0 : times[2][turns / 2];
  if (!rank)
    printf("{\"call\": \"%s\", \"bytes\": %d, \"layer_us\": %.3f, \"host_us\": %.3f}\n", name, bytes,
           times[0][turns / 2] - idle, times[1][turns / 2] - idle);
  for (int i = 0; i < pairs; i++) free(ins[i]), free(outs[i]);
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(WORLD, &rank);
  MPI_Comm_size(WORLD, &ranks);
  assert(argc >= 3 && ranks <= MOST_RANKS);
  is_fresh = !strcmp(argv[2], "fresh"), pairs = strcmp(argv[2], "many") ? 1 : MANY;
  /* The layer stands in front of dlsym too. */
  void *(*lookup)(void *, const char *) = dlsym(dlopen("libc.so.6", RTLD_LAZY), "dlsym");
  Dl_info host;
  assert(dladdr(PMPI_Comm_rank, &host));
  void *scopes[] = {RTLD_DEFAULT, dlopen(host.dli_fname, RTLD_LAZY)};
  for (int index = 0; index < 2 * CALLS; index++) {
    const char *base = NAMES[index / 2];
    char name[40], wanted[400], word[42];
    sprintf(name, index % 2 ? "MPI_I%c%s" : "MPI_%c%s", base[0] | (index % 2) << 5, base + 1);
    snprintf(wanted, sizeof wanted, ",%s,", argv[argc - 1]), sprintf(word, ",%s,", name + 4);
    if (argc > 3 && !strstr(wanted, word)) continue;
    struct way ways[2];
    for (int way = 0; way < 2; way++)
      ways[way] = (struct way){lookup(scopes[way], name), lookup(scopes[way], "MPI_Wait"), index % 2 == 0};
    assert(ways[0].start != ways[1].start);
    for (char *size = argv[1]; *size && (size == argv[1] || index / 2 < CALLS - 1); size += *size == ',')
      race(name, index / 2, ways, strtol(size, &size, 10));
  }
  return MPI_Finalize();
}
