// Counters, settings and faults, shared by all of the stand-in's libraries. Python reaches them through
// ctypes.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

// Counters start at zero. Those named `live_...` must be back there when the process ends.
void standin_add(const char* counter, long amount);
// All counters, as a JSON object that stays valid until this thread's next call.
const char* standin_counts(void);

// The setting `name` starts as the environment's STANDIN_NAME. Null when it is unset; `standin_set` takes
// null too.
const char* standin_setting(const char* name);
void standin_set(const char* name, const char* value);

// Whether the fault strikes this time. Its setting numbers the occasions since it was set, from 1: "3", "1-2"
// or "2-".
int standin_fault(const char* name);

// Raises an NSException if the fault strikes. It lives in Foundation.
void standin_raise(const char* fault);

// Records a misuse that Apple's libraries would punish with a crash, a leak or wrong data instead of an
// error.
void standin_violation(const char* what);

#ifdef __cplusplus
}
#endif
