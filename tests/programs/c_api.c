/* Calls every function of the C API, rightly and wrongly, on three ranks. */
#include <assert.h>
#include <dpucoll.h>
#include <stdio.h>
#include <string.h>

#define OK(call) assert((call) == DPUCOLL_OK || !fputs(dpucoll_last_error(), stderr))
#define REFUSED(call, cause) \
  assert((call) == DPUCOLL_INVALID_ARGUMENT && strstr(dpucoll_last_error(), cause))

static dpucoll_session *session;
static dpucoll_team *world;
static int32_t rank;

static dpucoll_args in_place(dpucoll_collective collective, int32_t *values, uint64_t count) {
  dpucoll_args args = dpucoll_args_new(collective, DPUCOLL_I32);
  args.flags = DPUCOLL_IN_PLACE;
  args.output = values;
  args.output_count = count;
  return args;
}

static int32_t sum_of_ranks(dpucoll_team *team) {
  int32_t value = rank;
  dpucoll_args args = in_place(DPUCOLL_ALLREDUCE, &value, 1);
  OK(dpucoll_run(team, &args));
  dpucoll_team_free(team);
  return value;
}

static void teams(void) {
  char id[DPUCOLL_TEAM_ID_BYTES];
  dpucoll_team *team;
  OK(dpucoll_team_id_new(session, id));
  dpucoll_args share = in_place(DPUCOLL_BROADCAST, (int32_t *)(void *)id, sizeof id / 4);
  OK(dpucoll_run(world, &share));
  OK(dpucoll_team_join(session, id, 2 - rank, 3, "reversed", &team));
  assert(dpucoll_team_rank(team) == 2u - rank && dpucoll_team_size(team) == 3);
  assert(sum_of_ranks(team) == 3);
  OK(dpucoll_team_split(world, rank == 1 ? -1 : 7, 0, &team));
  assert(rank == 1 ? team == NULL : sum_of_ranks(team) == 2);
  if (rank < 2) {
    OK(dpucoll_team_subset(world, (uint32_t[]){1, 0}, 2, &team));
    assert(sum_of_ranks(team) == 1);
  }
}

static void blocks_and_sends(void) {
  int32_t own[2] = {rank, rank}, all[5] = {9, 9, 9, 9, 9};
  dpucoll_block blocks[3] = {{4, 1}, {0, 0}, {0, 2}};
  dpucoll_args args = dpucoll_args_new(DPUCOLL_ALLGATHERV, DPUCOLL_I32);
  args.input = own, args.input_count = blocks[rank].count;
  args.output = all, args.output_count = 5, args.output_blocks = blocks;
  OK(dpucoll_run(world, &args));
  assert(!memcmp(all, (int32_t[]){2, 2, 9, 9, 0}, sizeof all));

  if (rank == 1) return;
  args = in_place(rank ? DPUCOLL_SEND : DPUCOLL_RECEIVE, own, 2);
  args.root = 2 - rank, args.tag = 77;
  OK(dpucoll_run(world, &args));
  assert(own[1] == 2);
}

static void without_the_host(void) {
  static int32_t values[3];
  void *word;
  dpucoll_registration *registration;
  dpucoll_persistent *persistent;
  dpucoll_request *request;
  OK(dpucoll_alloc(session, 8, &word));
  OK(dpucoll_register(session, values, sizeof values, &registration));
  dpucoll_args sum = in_place(DPUCOLL_ALLREDUCE, values, 3), triggered = sum;
  triggered.trigger = word, triggered.trigger_value = 1;
  OK(dpucoll_persistent_new(world, &triggered, &persistent));
  for (int32_t round = 1; round <= 3; round++) {
    OK(dpucoll_persistent_start(persistent, &request));
    assert(!dpucoll_test(request, 10));
    values[2] = round;
    __atomic_store_n((uint64_t *)word, round, __ATOMIC_RELEASE);
    while (!dpucoll_test(request, 0)) continue;
    OK(dpucoll_wait(request));
    assert(values[2] == 3 * round);
  }
  dpucoll_persistent_free(persistent);

  OK(dpucoll_post_chain((dpucoll_team *[]){world, world}, (const dpucoll_args *[]){&sum, &sum}, 2,
                        &request));
  OK(dpucoll_wait(request));
  assert(values[2] == 81);
  dpucoll_registration_free(registration);
  OK(dpucoll_free(word));
  REFUSED(dpucoll_free(word), "did not come from");
}

static void mistakes(void) {
  struct {
    dpucoll_args args;
    uint64_t later;
  } newer = {dpucoll_args_new(DPUCOLL_BARRIER, DPUCOLL_U8), 0};
  newer.args.size = sizeof newer;
  OK(dpucoll_run(world, &newer.args));
  newer.later = 1;
  REFUSED(dpucoll_run(world, &newer.args), "upgrade");
  dpucoll_args args = {0};
  REFUSED(dpucoll_run(world, &args), "dpucoll_args_new");
  args = dpucoll_args_new(99, DPUCOLL_U8);
  REFUSED(dpucoll_run(world, &args), "no collective 99");
  REFUSED(dpucoll_run(NULL, &args), "team is a null pointer");
  REFUSED(dpucoll_post(world, &args, NULL), "null pointer");
  REFUSED(dpucoll_wait(NULL), "null pointer");
  for (dpucoll_status status = DPUCOLL_OK; status <= DPUCOLL_SYSTEM; status++)
    for (dpucoll_status other = -1; other < status; other++)
      assert(strcmp(dpucoll_status_string(status), dpucoll_status_string(other)));

  dpucoll_team *team;
  OK(dpucoll_team_duplicate(world, &team));
  REFUSED(dpucoll_team_set_wire(team, 9), "no wire 9");
  OK(dpucoll_team_set_wire(team, DPUCOLL_WIRE_BF16));
  for (dpucoll_wire wire = DPUCOLL_WIRE_TEAM; wire <= DPUCOLL_WIRE_EXACT; wire++) {
    float values[2000] = {rank == 0 ? 1.001f : 0};
    args = dpucoll_args_new(DPUCOLL_ALLREDUCE, DPUCOLL_F32);
    args.flags = DPUCOLL_IN_PLACE, args.output = values, args.output_count = 2000, args.wire = wire;
    OK(dpucoll_run(team, &args));
    assert(values[0] == (wire == DPUCOLL_WIRE_TEAM ? 1 : 1.001f));
  }
  dpucoll_team_free(team);
  dpucoll_stream *stream;
  REFUSED(dpucoll_stream_opencl(NULL, &stream), "null pointer");
  REFUSED(dpucoll_stream_cuda(NULL, &stream), "DPUCOLL_CUDA=1");
  OK(dpucoll_team_duplicate(world, &team));
  OK(dpucoll_team_set_timeout(team, 100000));
  args = dpucoll_args_new(DPUCOLL_BARRIER, DPUCOLL_U8);
  OK(dpucoll_run(team, &args));
  OK(dpucoll_run(world, &args));
  if (rank == 2) OK(dpucoll_team_abort(team));
  assert(dpucoll_run(team, &args) == DPUCOLL_ABORTED && dpucoll_last_error_rank() == 2);
  dpucoll_team *survivors;
  uint32_t old_ranks[3];
  uint64_t completed = 9;
  if (rank != 1) {
    OK(dpucoll_team_shrink(team, &survivors, old_ranks, &completed));
    assert(old_ranks[1] == 2 && completed == 1);
    char id[DPUCOLL_TEAM_ID_BYTES];
    dpucoll_team *larger, *newcomer;
    dpucoll_request *request;
    OK(dpucoll_team_grow(survivors, 1, &larger, id));
    OK(dpucoll_post(larger, &args, &request));
    if (rank == 0) {
      OK(dpucoll_team_join(session, id, 2, 3, NULL, &newcomer));
      OK(dpucoll_run(newcomer, &args));
      dpucoll_team_free(newcomer);
    }
    OK(dpucoll_wait(request));
    assert(dpucoll_team_size(larger) == 3);
    dpucoll_team_free(larger);
    assert(sum_of_ranks(survivors) == 2);
  }
  dpucoll_team_free(team);
  OK(dpucoll_run(world, &args));
}

int main(void) {
  assert(dpucoll_session_open("/nonexistent", &session) == DPUCOLL_AGENT_UNAVAILABLE && !session);
  OK(dpucoll_session_open(NULL, &session));
  OK(dpucoll_team_world(session, &world));
  rank = (int32_t)dpucoll_team_rank(world);
  teams();
  blocks_and_sends();
  without_the_host();
  mistakes();
  dpucoll_session_free(session);
  dpucoll_team_free(world);
  puts(dpucoll_version());
  return 0;
}
