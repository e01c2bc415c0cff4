/* mpi_random FIRST_SEED SEEDS PREFIX [reference]: runs the legal MPI program that each seed stands for, and
 * writes a digest of every buffer to PREFIX.RANK. The files must be the same with and without the layer.
 * A reference makes every collective a blocking one, since some non-blocking ones hang in Open MPI.
 *
 * Each step draws from two generators: `shared` gives every rank the same numbers, and `own` does not.
 * Values are small whole numbers, so that no order of reduction rounds. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include "persistent.h"

enum { STEPS = 60, MOST_RANKS = 8, COMMUNICATORS = 6, SLOTS = 6, GUARD = 64 };
enum { BLOCKING, IMMEDIATE, REPEATED };
enum { MALLOC, CALLOC, ALLOC_MEM, MMAP };

struct buffer {
  char *whole, *start;
  size_t room, used;
  int kind;
};

/* A call whose results have yet to be looked at. Its arrays must last as long as its request. */
struct slot {
  const char *name;
  /* Only data that is merely moved may be any bytes. */
  int only_moves;
  int step, is_persistent, counts[2][MOST_RANKS], places[2][MOST_RANKS];
  MPI_Aint addresses[2][MOST_RANKS];
  MPI_Datatype types[2][MOST_RANKS];
  struct buffer input, output;
  /* MPI leaves the output undefined from here on. */
  size_t defined;
};

static struct slot slots[SLOTS];
static MPI_Request requests[2 * SLOTS];
static MPI_Comm communicators[COMMUNICATORS];
static uint64_t seed, shared, own;
static int world_rank, step, is_reference;
static FILE *digests;

static uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

static int below(uint64_t *generator, int end) { return mix(*generator += 0x9e3779b97f4a7c15) % end; }

static int some_count(void) {
  static const int ends[] = {1, 4, 4, 40, 40, 600, 9000, 70000};
  return below(&shared, ends[below(&shared, 8)]) + (below(&shared, 8) > 0);
}

static void release(struct buffer *buffer) {
  if (!buffer->whole) return;
  if (buffer->kind == MMAP) munmap(buffer->whole, buffer->room);
  else if (buffer->kind == ALLOC_MEM) MPI_Free_mem(buffer->whole);
  else free(buffer->whole);
  buffer->whole = NULL;
}

/* Often it is the slot's last buffer again, at another offset. */
static void *prepare(struct buffer *buffer, size_t bytes) {
  size_t before = below(&own, 2) ? 0 : 16 * below(&own, 400);
  buffer->used = before + bytes + GUARD;
  if (!buffer->whole || buffer->room < buffer->used || !below(&own, 3)) {
    release(buffer);
    size_t room = buffer->room = buffer->used;
    buffer->kind = below(&own, 2) ? MALLOC : below(&own, 4);
    if (buffer->kind == MMAP) buffer->whole = mmap(0, room, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    else if (buffer->kind == ALLOC_MEM) MPI_Alloc_mem(room, MPI_INFO_NULL, &buffer->whole);
    else buffer->whole = buffer->kind == CALLOC ? calloc(room, 1) : malloc(room);
  }
  uint32_t first = below(&own, 1 << 20);
  for (size_t i = 0; i < buffer->used; i++) buffer->whole[i] = (first + i) * 2654435761u >> 24;
  return buffer->start = buffer->whole + before;
}

static uint64_t digest(const char *bytes, size_t count) {
  uint64_t sum = count;
  for (size_t i = 0; i < count; i++) sum += (uint8_t)bytes[i] * (2 * i + 1) * (i + 0x9e3779b9);
  return sum;
}

static void look_at(struct slot *slot) {
  struct buffer *in = &slot->input, *out = &slot->output;
  size_t kept = slot->defined == SIZE_MAX ? out->used : out->start - out->whole + slot->defined;
  fprintf(digests, "seed %lu step %d %s: input %016lx output %016lx\n", seed, slot->step, slot->name,
          digest(in->whole, in->used), digest(out->whole, kept));
}

static void complete(MPI_Request *some, int count) {
  int way = below(&own, 7), flag = 0, index = 0, indices[2 * SLOTS];
  if (way == 0) MPI_Waitall(count, some, MPI_STATUSES_IGNORE);
  while (way == 1 && !flag) MPI_Testall(count, some, &flag, MPI_STATUSES_IGNORE);
  while (way == 2 && index != MPI_UNDEFINED) MPI_Waitany(count, some, &index, MPI_STATUS_IGNORE);
  while (way == 3 && index != MPI_UNDEFINED) MPI_Waitsome(count, some, &index, indices, MPI_STATUSES_IGNORE);
  while (way == 4 && index != MPI_UNDEFINED) MPI_Testsome(count, some, &index, indices, MPI_STATUSES_IGNORE);
  while (way == 5 && !(flag && index == MPI_UNDEFINED)) MPI_Testany(count, some, &index, &flag, MPI_STATUS_IGNORE);
  while (way == 6 && count--) MPI_Wait(&some[count], MPI_STATUS_IGNORE);
}

static void finish(int first, int count) {
  complete(&requests[2 * first], 2 * count);
  for (int i = first; i < first + count; i++) {
    if (slots[i].name) look_at(&slots[i]);
    if (slots[i].is_persistent) MPI_Request_free(&requests[2 * i]);
    slots[i].name = NULL, slots[i].is_persistent = 0;
  }
}

/* One of several ways to lay `ints` ints out in at most `4 * ints`. It lives until 64 more have been made. */
static MPI_Datatype some_type(int ints) {
  static MPI_Datatype made[64];
  static int next;
  MPI_Datatype type, inner;
  int ones[] = {1, 1, 1, 1}, backwards[] = {ints - 1, ints - 2, ints - 3, ints - 4};
  switch (below(&own, 12)) {
  case 0: MPI_Type_vector(ints, 1, 2, MPI_INT, &type); break;
  case 1: MPI_Type_indexed(ints, ones, backwards, MPI_INT, &type); break;
  case 2: MPI_Type_create_hvector(ints, 1, 12, MPI_INT, &type); break;
  case 3: MPI_Type_create_subarray(2, (int[]){2, ints + 1}, (int[]){1, ints}, (int[]){1, 1}, MPI_ORDER_C, MPI_INT, &type); break;
  case 4: MPI_Type_create_struct(2, (int[]){1, ints - 1}, (MPI_Aint[]){0, 4}, (MPI_Datatype[]){MPI_INT, MPI_INT}, &type); break;
  case 5: MPI_Type_create_indexed_block(1, ints, ones, MPI_INT, &type); break;
  case 6:
    MPI_Type_contiguous(ints, MPI_INT, &inner);
    MPI_Type_create_resized(inner, 0, 4 * ints + 4 * below(&own, 2), &type);
    MPI_Type_free(&inner);
    break;
  default:
    if (ints == 1) return MPI_INT;
    MPI_Type_contiguous(ints, MPI_INT, &type);
  }
  MPI_Type_commit(&type);
  if (next >= 64) MPI_Type_free(&made[next % 64]);
  return made[next++ % 64] = type;
}

static size_t extent(MPI_Datatype type) {
  MPI_Aint lower, bytes;
  MPI_Type_get_extent(type, &lower, &bytes);
  return bytes;
}

/* Lays one side's blocks out, forwards or backwards and perhaps with gaps. Returns the bytes that they span. */
static size_t lay_out(struct slot *slot, int side, int blocks, int has_many_types) {
  int is_backwards = below(&own, 2), gap = below(&own, 2);
  size_t end = 0;
  for (int turn = 0; turn < blocks; turn++) {
    int i = is_backwards ? blocks - 1 - turn : turn;
    size_t each = extent(slot->types[side][i]);
    slot->addresses[side][i] = end;
    slot->places[side][i] = has_many_types ? end : end / each;
    /* Some types start an int late. */
    end += (slot->counts[side][i] + gap) * each + (has_many_types ? sizeof(int) : 0);
  }
  return end;
}

/* Before a persistent call's second start, which must read the input afresh. */
static void renew(struct slot *slot, MPI_Request *request) {
  complete(request, 1);
  look_at(slot);
  for (size_t i = 0; i < slot->input.used; i++) slot->input.whole[i]++;
}

#define CALL(blocking, immediate, ...)                                                              \
  do {                                                                                              \
    slot->name = form == BLOCKING ? #blocking : form == IMMEDIATE ? #immediate : #blocking "_init"; \
    slot->is_persistent = form == REPEATED && !is_reference;                                        \
    if (slot->is_persistent) PERSISTENT(blocking)(__VA_ARGS__, MPI_INFO_NULL, request);             \
    for (int start = 0; start <= (form == REPEATED && slot->only_moves); start++) {                 \
      if (start) renew(slot, request);                                                              \
      if (form == BLOCKING || is_reference) MPI_##blocking(__VA_ARGS__);                            \
      else if (form == IMMEDIATE) MPI_##immediate(__VA_ARGS__, request);                            \
      else if (start) MPI_Startall(1, request);                                                     \
      else MPI_Start(request);                                                                      \
    }                                                                                               \
  } while (0)

struct call {
  struct slot *slot;
  MPI_Request *request;
  MPI_Comm comm;
  int form, rank, size;
};
#define OPEN(call)                             \
  struct slot *slot = call.slot;               \
  MPI_Request *request = call.request;         \
  MPI_Comm comm = call.comm;                   \
  int form = call.form, rank = call.rank, size = call.size

#define FILL(type, value) for (size_t i = 0; i < count; i++) ((type *)start)[i] = value

static void fill_numbers(void *start, size_t count, MPI_Datatype type) {
  int first = below(&own, 100);
  if (type == MPI_FLOAT) FILL(float, 1 + (i + first) % 3);
  else if (type == MPI_DOUBLE) FILL(double, 1 + (i + first) % 3);
  else if (type == MPI_INT) FILL(int, (int)((i + first) % 5) - 2);
  else if (type == MPI_INT64_T) FILL(int64_t, (int64_t)((i + first) % 7) - 3);
  else if (type == MPI_UINT8_T) FILL(uint8_t, (i + first) % 3);
  else if (type == MPI_SHORT) FILL(short, (i + first) % 3);
  else if (count *= 2, type == MPI_2INT) FILL(int, (i * 7 + first) % 5);
  else FILL(double, 1 + (i + first) % 3);
}

static void reduction(struct call call) {
  OPEN(call);
  MPI_Datatype types[] = {MPI_FLOAT, MPI_DOUBLE, MPI_INT, MPI_INT64_T, MPI_UINT8_T, MPI_SHORT, MPI_2INT, MPI_C_DOUBLE_COMPLEX};
  MPI_Op ops[] = {MPI_SUM,  MPI_PROD, MPI_MIN, MPI_MAX,  MPI_LAND,   MPI_LOR,
                  MPI_LXOR, MPI_BAND, MPI_BOR, MPI_BXOR, MPI_MINLOC, MPI_MAXLOC};
  int sort = below(&shared, 8), which = below(&shared, 6), n = some_count(), root = below(&shared, size), total = 0;
  int is_in_place = below(&shared, 2) && (which != 1 || rank == root), *counts = slot->counts[0];
  MPI_Datatype type = types[sort];
  MPI_Op op = ops[(sort == 6) * 10 + below(&shared, sort < 2 ? 4 : sort < 6 ? 10 : sort == 6 ? 2 : 1)];
  for (int i = 0; i < size; i++) total += counts[i] = which == 5 ? below(&shared, n + 1) : n;
  total = which < 4 ? n : total;
  void *from = prepare(&slot->input, total * extent(type)), *to = prepare(&slot->output, total * extent(type));
  fill_numbers(is_in_place ? to : from, total, type);
  from = is_in_place ? MPI_IN_PLACE : from;
  if (which >= 4 && is_in_place) slot->defined = counts[rank] * extent(type);
  if (which == 3 && rank == 0) slot->defined = 0;
  if (which == 0) CALL(Allreduce, Iallreduce, from, to, n, type, op, comm);
  if (which == 1) CALL(Reduce, Ireduce, from, rank == root ? to : NULL, n, type, op, root, comm);
  if (which == 2) CALL(Scan, Iscan, from, to, n, type, op, comm);
  if (which == 3) CALL(Exscan, Iexscan, from, to, n, type, op, comm);
  if (which == 4) CALL(Reduce_scatter_block, Ireduce_scatter_block, from, to, n, type, op, comm);
  if (which == 5) CALL(Reduce_scatter, Ireduce_scatter, from, to, counts, type, op, comm);
}

/* The size of the block that one rank sends another, alike both ways. */
static int between(uint64_t key, int a, int b, int most) { return mix(key + (a + 1) * (b + 1) * (a + b + 7)) % (most + 1); }

static void movement(struct call call) {
  OPEN(call);
  int which = below(&shared, 10), n = some_count() / 2, root = below(&shared, size), ints = 1 + below(&shared, 4);
  int is_in_place = below(&shared, 3) == 0, is_root = rank == root;
  MPI_Datatype s = some_type(ints), r = some_type(ints);
  for (int i = 0; i < size; i++) {
    int is_listed = which == 2 || which == 4 || which == 6;
    slot->counts[0][i] = slot->counts[1][i] = which >= 8 ? between(shared, rank, i, n) : is_listed ? between(shared, i, i, n) : n;
    slot->types[0][i] = which == 9 ? some_type(ints) : s, slot->types[1][i] = which == 9 ? some_type(ints) : r;
  }
  void *from = prepare(&slot->input, lay_out(slot, 0, size, which == 9)), *to = prepare(&slot->output, lay_out(slot, 1, size, which == 9));
  int *counts = slot->counts[0], *sent_at = slot->places[0], *got_at = slot->places[1], mine = counts[rank];
  /* Whatever MPI calls insignificant is nonsense. */
  int *nowhere = (int *)8;
  if (is_in_place && (which == 1 || which == 2 || which >= 7 || (is_root && (which == 3 || which == 4))))
    from = MPI_IN_PLACE;
  if (is_in_place && is_root && (which == 5 || which == 6)) to = MPI_IN_PLACE;
  if (which == 0) CALL(Bcast, Ibcast, to, n, r, root, comm);
  if (which == 1) CALL(Allgather, Iallgather, from, n, s, to, n, r, comm);
  if (which == 2) CALL(Allgatherv, Iallgatherv, from, mine, s, to, counts, got_at, r, comm);
  if (which == 3) CALL(Gather, Igather, from, n, s, is_root ? to : nowhere, is_root ? n : -1, r, root, comm);
  if (which == 4) CALL(Gatherv, Igatherv, from, mine, s, is_root ? to : nowhere, is_root ? counts : NULL, is_root ? got_at : NULL, r, root, comm);
  if (which == 5) CALL(Scatter, Iscatter, is_root ? from : nowhere, is_root ? n : -1, s, to, n, r, root, comm);
  if (which == 6) CALL(Scatterv, Iscatterv, is_root ? from : nowhere, is_root ? counts : NULL, is_root ? sent_at : NULL, s, to, mine, r, root, comm);
  if (which == 7) CALL(Alltoall, Ialltoall, from, n, s, to, n, r, comm);
  if (which == 8) CALL(Alltoallv, Ialltoallv, from, counts, sent_at, s, to, counts, got_at, r, comm);
  if (which == 9) CALL(Alltoallw, Ialltoallw, from, counts, sent_at, slot->types[0], to, counts, got_at, slot->types[1], comm);
}

static void among_neighbours(struct call call, int topology) {
  OPEN(call);
  int peers[2][MOST_RANKS], weights[MOST_RANKS], degrees[2] = {2, 2}, is_weighted;
  int which = below(&shared, 5), n = some_count(), ints = 1 + below(&shared, 4);
  if (topology == MPI_CART) {
    MPI_Cart_shift(comm, 0, 1, &peers[0][0], &peers[0][1]);
    memcpy(peers[1], peers[0], sizeof peers[0]);
  } else {
    MPI_Dist_graph_neighbors_count(comm, &degrees[1], &degrees[0], &is_weighted);
    MPI_Dist_graph_neighbors(comm, degrees[1], peers[1], weights, degrees[0], peers[0], weights);
  }
  MPI_Datatype types[] = {some_type(ints), some_type(ints)}, s = types[0], r = types[1];
  for (int side = 0; side < 2; side++)
    for (int i = 0; i < degrees[side]; i++) {
      int peer = peers[side][i] < 0 ? size : peers[side][i];
      slot->counts[side][i] = which >= 3 ? between(shared, rank, peer, n) : which == 1 ? between(shared, peer, peer, n) : n;
      slot->types[side][i] = which == 4 ? some_type(ints) : types[side];
    }
  void *from = prepare(&slot->input, lay_out(slot, 0, degrees[0], which == 4) + n * extent(s)), *to = prepare(&slot->output, lay_out(slot, 1, degrees[1], which == 4));
  int *sent = slot->counts[0], *got = slot->counts[1];
  if (which == 0) CALL(Neighbor_allgather, Ineighbor_allgather, from, n, s, to, n, r, comm);
  if (which == 1) CALL(Neighbor_allgatherv, Ineighbor_allgatherv, from, between(shared, rank, rank, n), s, to, got, slot->places[1], r, comm);
  if (which == 2) CALL(Neighbor_alltoall, Ineighbor_alltoall, from, n, s, to, n, r, comm);
  if (which == 3) CALL(Neighbor_alltoallv, Ineighbor_alltoallv, from, sent, slot->places[0], s, to, got, slot->places[1], r, comm);
  if (which == 4) CALL(Neighbor_alltoallw, Ineighbor_alltoallw, from, sent, slot->addresses[0], slot->types[0], to, got, slot->addresses[1], slot->types[1], comm);
}

static void messages(struct call call) {
  OPEN(call);
  int n = some_count(), shift = below(&shared, size), to = (rank + shift) % size;
  void *input = prepare(&slot->input, 4 * n), *output = prepare(&slot->output, 4 * n);
  MPI_Irecv(output, n, MPI_INT, (rank + size - shift) % size, step, comm, request);
  if (form == BLOCKING) MPI_Ssend(input, n, MPI_INT, to, step, comm);
  else MPI_Issend(input, n, MPI_INT, to, step, comm, request + 1);
  slot->name = "a message";
}

static void barrier(struct call call) {
  struct slot *slot = call.slot;
  MPI_Request *request = call.request;
  int form = call.form;
  prepare(&slot->input, 0), prepare(&slot->output, 0);
  CALL(Barrier, Ibarrier, call.comm);
}

static void replace_communicator(MPI_Comm parent, MPI_Comm *place) {
  MPI_Comm made = MPI_COMM_NULL;
  MPI_Request request;
  MPI_Group all, some;
  int rank = 0, size = 0, way = below(&shared, 6), peers[2][MOST_RANKS], degrees[2] = {0}, ones[] = {1, 1, 1, 1, 1, 1, 1, 1};
  if (parent == MPI_COMM_NULL) way = -1;
  else MPI_Comm_rank(parent, &rank), MPI_Comm_size(parent, &size);
  if (way == 0) MPI_Comm_dup(parent, &made);
  if (way == 1) MPI_Comm_idup(parent, &made, &request), MPI_Wait(&request, MPI_STATUS_IGNORE);
  if (way == 2) MPI_Comm_split(parent, below(&own, 8) ? !below(&own, 4) : MPI_UNDEFINED, below(&own, 9), &made);
  /* Where both neighbours are one rank, MPIs before 4.1 disagree on which block goes where. */
  if (way == 3) MPI_Cart_create(parent, 1, &size, (int[]){size > 2 && below(&shared, 2)}, 0, &made);
  for (int i = 0; way == 4 && i < size; i++) {
    if (mix(shared + MOST_RANKS * rank + i) % 3) peers[0][degrees[0]++] = i;
    if (mix(shared + MOST_RANKS * i + rank) % 3) peers[1][degrees[1]++] = i;
  }
  if (way == 4) MPI_Dist_graph_create_adjacent(parent, degrees[1], peers[1], ones, degrees[0], peers[0], ones, MPI_INFO_NULL, 0, &made);
  if (way == 5) {
    MPI_Comm_group(parent, &all);
    MPI_Group_excl(all, 1, (int[]){below(&shared, size)}, &some);
    MPI_Comm_create(parent, some, &made);
    MPI_Group_free(&all);
    if (size > 1) MPI_Group_free(&some);
  }
  if (*place != MPI_COMM_NULL) MPI_Comm_free(place);
  *place = made;
}

static void take_step(void) {
  shared = mix(seed << 20 | step), own = mix(shared + world_rank + 1);
  int index = below(&shared, SLOTS), action = below(&shared, 20), topology;
  struct call call = {.slot = &slots[index], .request = &requests[2 * index]};
  call.comm = communicators[below(&shared, 3) ? below(&shared, COMMUNICATORS) : 0];
  call.form = below(&shared, 3);
  if (action < 3) {
    MPI_Comm *place = &communicators[1 + below(&shared, COMMUNICATORS - 1)];
    finish(0, SLOTS);
    return replace_communicator(call.comm, place);
  }
  finish(index, 1);
  if (call.comm == MPI_COMM_NULL) return;
  MPI_Comm_rank(call.comm, &call.rank), MPI_Comm_size(call.comm, &call.size), MPI_Topo_test(call.comm, &topology);
  call.slot->step = step, call.slot->defined = SIZE_MAX, call.slot->only_moves = action >= 12;
  if (action < 5) return messages(call);
  if (action < 6) barrier(call);
  else if (topology != MPI_UNDEFINED && action % 2) among_neighbours(call, topology);
  else if (action < 12) reduction(call);
  else movement(call);
}

int main(int argc, char **argv) {
  char path[4096];
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
  is_reference = argc > 4;
  snprintf(path, sizeof path, "%s.%d", argv[3], world_rank);
  digests = fopen(path, "w");
  setlinebuf(digests);
  for (int i = 0; i < 2 * SLOTS; i++) requests[i] = MPI_REQUEST_NULL;
  for (seed = atol(argv[1]); seed < (uint64_t)(atol(argv[1]) + atol(argv[2])); seed++) {
    communicators[0] = MPI_COMM_WORLD;
    for (int i = 1; i < COMMUNICATORS; i++) MPI_Comm_dup(MPI_COMM_WORLD, &communicators[i]);
    for (step = 0; step < STEPS; step++) take_step();
    finish(0, SLOTS);
    for (int i = 1; i < COMMUNICATORS; i++)
      if (communicators[i] != MPI_COMM_NULL) MPI_Comm_free(&communicators[i]);
    for (int i = 0; i < SLOTS; i++) release(&slots[i].input), release(&slots[i].output);
  }
  return fclose(digests) | MPI_Finalize();
}
