// A profile hook of the kind that sysTrace installs: at each call and return of any Python
// function it looks up whether that is one of a few to be timed.

#include <stddef.h>
#include <time.h>

enum { CALL = 0, RETURN = 3, MAX_WATCHED = 16, LOG = 4096 };

void PyEval_SetProfile(int (*hook)(void *, void *, int, void *), void *argument);
void *PyFrame_GetCode(void *frame);
void Py_DecRef(void *object);

static void *watched[MAX_WATCHED];
static struct timespec times[LOG];
size_t logged;

static int hook(void *object, void *frame, int what, void *argument) {
  if (what != CALL && what != RETURN) return 0;
  void *code = PyFrame_GetCode(frame);
  for (void **each = watched; *each; each++)
    if (*each == code) clock_gettime(CLOCK_REALTIME, &times[logged++ % LOG]);
  Py_DecRef(code);
  return 0;
}

void watch(size_t index, void *code) { watched[index] = code; }
void start(void) { PyEval_SetProfile(hook, NULL); }
void stop(void) { PyEval_SetProfile(NULL, NULL); }
