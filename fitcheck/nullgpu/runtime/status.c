/* Errors, the record of what was missing or in doubt, and the lookup of entry points by name. */
#include "null.h"
#include <dlfcn.h>
#include <pthread.h>

/* Distinct lines of text, which Python reads when the work is done. */
struct record { char lines[4 * KIB]; };
static struct record missing, doubts;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread int last_error;
static __thread char last_missing[160];

static bool add_line(struct record *record, const char *text) {
    char line[160];
    snprintf(line, sizeof line, "%s\n", text);
    pthread_mutex_lock(&lock);
    bool added = !strstr(record->lines, line) && strlen(record->lines) + strlen(line) < sizeof record->lines;
    if (added) strcat(record->lines, line);
    pthread_mutex_unlock(&lock);
    return added;
}

const char *null_missing_names(void) { return missing.lines; }
const char *null_doubts(void) { return doubts.lines; }
void null_doubt(const char *what) { add_line(&doubts, what); }

int null_missing(const char *name, int status) {
    snprintf(last_missing, sizeof last_missing, "the null GPU does not implement %s", name);
    add_line(&missing, name);
    return status;
}

int fail(int status) { return last_error = status; }
int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int status = last_error;
    last_error = SUCCESS;
    return status;
}

const char *cudaGetErrorString(int status) {
    switch (status) {
    case SUCCESS: return "no error";
    case INVALID_VALUE: return "invalid argument";
    case OUT_OF_MEMORY: return "out of memory";
    case INVALID_DEVICE: return "invalid device ordinal";
    case NOT_SUPPORTED: return last_missing;
    default: return "unknown error";
    }
}

int cuGetErrorString(int status, const char **text) {
    *text = cudaGetErrorString(status);
    return SUCCESS;
}

int cuGetErrorName(int status, const char **text) { return cuGetErrorString(status, text); }
const char *ncclGetLastError(void *communicator) { return last_missing; }

/* A caller names a function without its suffix, and means the revision that today's headers declare. */
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    char revised[160];
    snprintf(revised, sizeof revised, "%s_v2", name);
    void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    bool gained_an_argument = !strcmp(name, "cuCtxGetDevice") && version < 13000;
    *function = gained_an_argument ? NULL : dlsym(self, revised);
    if (!*function) *function = dlsym(self, name);
    if (found) *found = *function ? 0 : 1; /* CU_GET_PROC_ADDRESS_SUCCESS, or SYMBOL_NOT_FOUND */
    return SUCCESS;
}

int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
    cuGetProcAddress_v2(name, function, version, flags, NULL);
    return *function ? SUCCESS : NOT_FOUND;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, uint64_t flags, int *found) {
    return cuGetProcAddress_v2(name, function, version, flags, found);
}

int cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *found) {
    return cuGetProcAddress_v2(name, function, 12000, flags, found);
}

/* NVIDIA's own libraries carry a private runtime, which asks the driver for undocumented tables. Told that there are
   none, those that need no device, such as the compiler nvrtc, carry on. */
int cuGetExportTable(const void **table, const void *id) {
    *table = NULL;
    return NOT_SUPPORTED;
}
