/* Sums a vector over all ranks while the host is free.
 *
 *   cc example.c $(pkg-config --cflags --libs dpucoll) -o example
 *   dpucoll run -n 4 -- ./example */
#include <dpucoll.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 1 << 20 };

static void check(dpucoll_status status) {
  if (status != DPUCOLL_OK) {
    fprintf(stderr, "%s\n", dpucoll_last_error());
    exit(1);
  }
}

int main(void) {
  dpucoll_session *session;
  dpucoll_team *world;
  void *memory;
  check(dpucoll_session_open(NULL, &session));
  check(dpucoll_team_world(session, &world));
  check(dpucoll_alloc(session, COUNT * sizeof(float), &memory));

  float *values = (float *)memory;
  for (size_t i = 0; i < COUNT; i++) values[i] = (float)dpucoll_team_rank(world) + 1;

  dpucoll_args sum = dpucoll_args_new(DPUCOLL_ALLREDUCE, DPUCOLL_F32);
  sum.flags = DPUCOLL_IN_PLACE;
  sum.output = values;
  sum.output_count = COUNT;
  dpucoll_request *request;
  check(dpucoll_post(world, &sum, &request));
  /* Compute here. */
  check(dpucoll_wait(request));
  printf("rank %u: the sum is %g\n", dpucoll_team_rank(world), values[COUNT - 1]);

  check(dpucoll_free(memory));
  dpucoll_team_free(world);
  dpucoll_session_free(session);
  return 0;
}
