// A stand-in for libroctx64.so, libnvToolsExt.so and libms_tools_ext.so.

#include "device.h"

static long depth, last_id;

EXPORT int roctxRangePushA(const char*) { return depth++; }
EXPORT int roctxRangePop() { return --depth; }
EXPORT long roctxRangeStartA(const char*) { return ++last_id; }
EXPORT void roctxRangeStop(long) {}
EXPORT void roctxMarkA(const char*) {}

EXPORT int nvtxRangePushA(const char*) { return depth++; }
EXPORT int nvtxRangePop() { return --depth; }
EXPORT long nvtxRangeStartA(const char*) { return ++last_id; }
EXPORT void nvtxRangeEnd(long) {}
EXPORT void nvtxMarkA(const char*) {}

EXPORT long mstxRangeStartA(const char*, void*) { return ++last_id; }
EXPORT void mstxRangeEnd(long) {}
EXPORT void mstxMarkA(const char*, void*) {}
