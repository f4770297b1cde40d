/* Runs a table of loops, and offers one to nutpie as a log density. */
#ifdef _WIN32
unsigned long GetCurrentThreadId(void);
#define THIS_THREAD GetCurrentThreadId()
#else
void *pthread_self(void);
#define THIS_THREAD ((int64_t)pthread_self())
#endif

typedef void (*kernel)(int64_t n, double *const *arrays, const int64_t *strides);
enum { PAUSE, JUMP }; /* as in `compiled.py` */

/* A step is: its kernel, the number of arrays, the rank, the sizes (innermost first), each array's
   offset (complemented if it is among the constants), and the arrays' strides along each axis. */
static const int64_t *run_kernel(const int64_t *step, double *constants, double *work) {
  int64_t count = step[1], rank = step[2], at[rank], axis;
  const int64_t *sizes = step + 3, *offsets = sizes + rank, *strides = offsets + count;
  double *arrays[count];
  for (int i = 0; i < count; i++)
    arrays[i] = offsets[i] < 0 ? constants + ~offsets[i] : work + offsets[i];
  for (axis = 1; axis < rank; axis++) at[axis] = 0;
  do {
    ((kernel)step[0])(sizes[0], arrays, strides);
    for (axis = 1; axis < rank; axis++) {
      int64_t move = ++at[axis] < sizes[axis] ? 1 : 1 - sizes[axis];
      for (int i = 0; i < count; i++) arrays[i] += move * strides[axis * count + i];
      if (move == 1) break;
      at[axis] = 0;
    }
  } while (axis < rank);
  return strides + rank * count;
}

/* Runs up to the next PAUSE, and returns the step after it. A JUMP is followed by the offset of a
   flag, and by how far to go back if that is set. */
EXPORTED const int64_t *run(const int64_t *step, double *constants, double *work) {
  while (step[0] != PAUSE) {
    if (step[0] == JUMP) step += work[step[1]] ? -step[2] : 3;
    else step = run_kernel(step, constants, work);
  }
  return step + 1;
}

/* The fields of `InC`, in `nutpie_models.py`. */
struct density {
  const int64_t *table;
  double *constants, *workspaces;
  void (*in_python)(uint64_t dim, const double *x, double *gradient, double *value);
  int64_t count, size, position, value, gradient, diverted, stop, stand_in_calls, draws;
  double floor;
};

/* The head of a workspace. */
struct claim {
  char is_in_use;
  int64_t last_thread;
};

/* A workspace that is not in use: if possible this thread's last, which is in its core's cache. */
static struct claim *claim_workspace(struct density *d) {
  int64_t thread = THIS_THREAD;
  for (int64_t turn = 0;; turn++) {
    struct claim *claim = (struct claim *)(d->workspaces + turn % d->count * d->size);
    int64_t last = __atomic_load_n(&claim->last_thread, __ATOMIC_RELAXED);
    int is_suitable = last == thread || last == 0 || turn >= d->count;
    if (is_suitable && !__atomic_test_and_set(&claim->is_in_use, __ATOMIC_ACQUIRE)) {
      __atomic_store_n(&claim->last_thread, thread, __ATOMIC_RELAXED);
      return claim;
    }
  }
}

/* Whether the trace holds at `x`. */
static int evaluate(uint64_t dim, const double *x, double *gradient, double *value,
                    struct density *d) {
  struct claim *claim = claim_workspace(d);
  double *work = (double *)claim;
  __builtin_memcpy(work + d->position, x, dim * sizeof *x);
  run(d->table, d->constants, work);
  *value = work[d->value];
  __builtin_memcpy(gradient, work + d->gradient, dim * sizeof *x);
  int holds = !work[d->diverted];
  __atomic_clear(&claim->is_in_use, __ATOMIC_RELEASE);
  return holds;
}

/* A positive result tells nutpie that the point is impossible. */
EXPORTED int64_t log_density(uint64_t dim, const double *x, double *gradient, double *value,
                             struct density *d) {
  if (!__atomic_load_n(&d->stop, __ATOMIC_RELAXED) && !evaluate(dim, x, gradient, value, d))
    d->in_python(dim, x, gradient, value);
  if (__atomic_load_n(&d->stop, __ATOMIC_RELAXED)) { /* the stand-in: see `nutpie_models.py` */
    *value = 2 * d->floor * __atomic_add_fetch(&d->stand_in_calls, 1, __ATOMIC_RELAXED);
    for (uint64_t i = 0; i < dim; i++) gradient[i] = 1;
    return 0;
  }
  double total = *value;
  for (uint64_t i = 0; i < dim; i++) total += gradient[i];
  return *value > d->floor && fabs(total) < INFINITY ? 0 : 4;
}

EXPORTED int64_t keep_draw(uint64_t dim, uint64_t kept, const double *x, double *draw,
                           struct density *d) {
  __builtin_memcpy(draw, x, dim * sizeof *x);
  __atomic_fetch_add(&d->draws, 1, __ATOMIC_RELAXED);
  return 0;
}
